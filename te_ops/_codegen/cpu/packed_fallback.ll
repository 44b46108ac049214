; Calls the function that is the first argument on the others.

; A tvm-ffi function: its object header, and its entry point in the C calling convention.
%Function = type { [24 x i8], ptr }

define internal i32 @fall_back(ptr %args, i32 %given, ptr %result) {
  %function = call ptr @argument(ptr %args, i64 0)
  %entry_field = getelementptr %Function, ptr %function, i32 0, i32 1
  %entry = load ptr, ptr %entry_field
  %others = getelementptr %Any, ptr %args, i64 1
  %count = sub i32 %given, 1
  %status = call i32 %entry(ptr %function, ptr %others, i32 %count, ptr %result)
  ret i32 %status
}
