; Runs a kernel in the default floating-point mode on every thread, and gives each its own back.
; The mode belongs to a thread, and a new thread inherits it. With flush-to-zero set on some, the
; result would depend on which of them took which chunk. Part of the glue, as entry.ll explains.
;
; mode_<architecture>.ll defines @read_mode and @write_mode, for which 0 is the default.

; A parallel loop's body and its closure.
%Body = type { ptr, ptr }

; Of the latest caller. Callers may race for it, since no result depends on it.
@callers_mode = internal global i64 0

define internal i32 @run_kernel(ptr %addresses) {
  %mode = call i64 @enter_default_mode()
  store atomic i64 %mode, ptr @callers_mode monotonic, align 8
  %status = call i32 @te_ops_kernel(ptr %addresses)
  call void @leave_default_mode(i64 %mode)
  ret i32 %status
}

; The mode is set in the body, and not in the worker, whose code may be an earlier release's.
define internal i32 @launch_through(ptr %launcher, ptr %function, ptr %closure, i32 %shares) {
  %body = alloca %Body
  %with_function = insertvalue %Body poison, ptr %function, 0
  %with_closure = insertvalue %Body %with_function, ptr %closure, 1
  store %Body %with_closure, ptr %body
  ; If this starts PyTorch's threads, they must inherit what they would have from PyTorch.
  %mode = load atomic i64, ptr @callers_mode monotonic, align 8
  call void @leave_default_mode(i64 %mode)
  %status = call i32 %launcher(ptr @run_chunk, ptr %body, i32 %shares)
  call i64 @enter_default_mode()
  ret i32 %status
}

define internal i32 @run_chunk(i32 %chunk, ptr %shares, ptr %body_address) {
  %body = load %Body, ptr %body_address
  %function = extractvalue %Body %body, 0
  %closure = extractvalue %Body %body, 1
  %mode = call i64 @enter_default_mode()
  %status = call i32 %function(i32 %chunk, ptr %shares, ptr %closure)
  call void @leave_default_mode(i64 %mode)
  ret i32 %status
}

; Returns the mode that the thread had. Writing one stalls the CPU, so these two avoid it.
define internal i64 @enter_default_mode() {
start:
  %mode = call i64 @read_mode()
  %is_default = icmp eq i64 %mode, 0
  br i1 %is_default, label %done, label %write
write:
  call void @write_mode(i64 0)
  br label %done
done:
  ret i64 %mode
}

define internal void @leave_default_mode(i64 %mode) {
start:
  %is_default = icmp eq i64 %mode, 0
  br i1 %is_default, label %done, label %write
write:
  call void @write_mode(i64 %mode)
  br label %done
done:
  ret void
}
