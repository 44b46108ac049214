; Entry points, in tvm-ffi's calling convention, that check arrays and call a kernel's C function.
; They are written in LLVM IR so that building needs no C compiler. This file, launch.ll, homes.ll
; and mode.ll are joined into one object, the glue, of which each artifact holds a copy.
;
; The exported names, %Plan, %Pool and %Job are ABI 1. Saved kernels hold this code for ever, so a
; change to them needs a new ABI number, beside which te_ops._runtime must go on serving this one.

; Takes the addresses of the inputs, then of the outputs. Run-time extents are a last input, an array
; of i64. Returns 0, or -1 with an error raised.
declare i32 @te_ops_kernel(ptr)

%Any = type { i32, i32, i64 }  ; a tvm-ffi value: type index, padding, payload

define internal ptr @argument(ptr %args, i64 %index) {
  %field = getelementptr %Any, ptr %args, i64 %index, i32 2
  %payload = load ptr, ptr %field
  ret ptr %payload
}

; ---- The general call: Python has checked everything ---------------------------------------------

; run_addresses(address, ...)
define i32 @__tvm_ffi_run_addresses(ptr %self, ptr %args, i32 %given, ptr %result) {
start:
  %count = zext i32 %given to i64
  %addresses = alloca ptr, i64 %count
  br label %gather
gather:
  %i = phi i64 [ 0, %start ], [ %next, %gather ]
  %address = call ptr @argument(ptr %args, i64 %i)
  %slot = getelementptr ptr, ptr %addresses, i64 %i
  store ptr %address, ptr %slot
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %gather, label %run
run:
  %status = call i32 @run_kernel(ptr %addresses)
  ret i32 %status
}

; ---- Repeated calls: the arrays are checked here, against a plan ---------------------------------
; These return True, or None without touching anything if the arrays are not as planned.

; Owned by te_ops._runtime.cpu.call_check: arrays, %Expected for each, pairs, %Pair for each, and for NumPy
; the ndarray type, the size of a Python object's header, and the offset of a tuple's items.
%Plan = type { i64, ptr, i64, ptr, ptr, i64, i64 }
; dtype, required flags, alignment - 1, rank, an %Axis for each axis.
%Expected = type { i64, i64, i64, i64, ptr }
%Axis = type { i64, i64 }  ; extent, stride
; Two arrays that must not overlap: index, index, bytes, bytes, whether they may be the very same.
%Pair = type { i64, i64, i64, i64, i64 }
; An array as it came: data (null if it is of the wrong kind), dtype, flags, rank, extents, strides.
%Found = type { ptr, i64, i32, i32, ptr, ptr }

; run_ndarrays(plan, id of a tuple of arrays)
define i32 @__tvm_ffi_run_ndarrays(ptr %self, ptr %args, i32 %given, ptr %result) {
  %plan = call ptr @argument(ptr %args, i64 0)
  %tuple = call ptr @argument(ptr %args, i64 1)
  %header_field = getelementptr %Plan, ptr %plan, i32 0, i32 5
  %header = load i64, ptr %header_field
  %length_field = getelementptr i8, ptr %tuple, i64 %header
  %length = load i64, ptr %length_field
  %status = call i32 @run_planned(ptr %plan, ptr @read_ndarray, ptr %tuple, i64 %length, ptr %result)
  ret i32 %status
}

; run_tensors(plan, DLPack tensor, ...)
define i32 @__tvm_ffi_run_tensors(ptr %self, ptr %args, i32 %given, ptr %result) {
  %plan = call ptr @argument(ptr %args, i64 0)
  %tensors = getelementptr %Any, ptr %args, i64 1
  %count = zext i32 %given to i64
  %length = sub i64 %count, 1
  %status = call i32 @run_planned(ptr %plan, ptr @read_tensor, ptr %tensors, i64 %length, ptr %result)
  ret i32 %status
}

; NumPy's array after the object header: data, rank, extents, strides, base, descriptor, flags.
%NDArray = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }

define internal void @read_ndarray(ptr %found, ptr %plan_address, ptr %tuple, i64 %index) {
start:
  %plan = load %Plan, ptr %plan_address
  %ndarray_type = extractvalue %Plan %plan, 4
  %header = extractvalue %Plan %plan, 5
  %items_offset = extractvalue %Plan %plan, 6
  %items = getelementptr i8, ptr %tuple, i64 %items_offset
  %item = getelementptr ptr, ptr %items, i64 %index
  %object = load ptr, ptr %item
  %fields = getelementptr i8, ptr %object, i64 %header
  %type_field = getelementptr ptr, ptr %fields, i64 -1
  %type = load ptr, ptr %type_field
  %is_ndarray = icmp eq ptr %type, %ndarray_type
  br i1 %is_ndarray, label %read, label %refuse
read:
  %array = load %NDArray, ptr %fields
  %data = extractvalue %NDArray %array, 0
  %rank = extractvalue %NDArray %array, 1
  %extents = extractvalue %NDArray %array, 2
  %strides = extractvalue %NDArray %array, 3
  %descriptor = extractvalue %NDArray %array, 5
  %flags = extractvalue %NDArray %array, 6
  ; The descriptor's second word holds its kind, byte order and type number.
  %descriptor_fields = getelementptr i8, ptr %descriptor, i64 %header
  %dtype_field = getelementptr i64, ptr %descriptor_fields, i64 1
  %dtype = load i64, ptr %dtype_field
  call void @report(ptr %found, ptr %data, i64 %dtype, i32 %flags, i32 %rank, ptr %extents, ptr %strides)
  ret void
refuse:
  store ptr null, ptr %found
  ret void
}

; data, device type, device, rank, dtype, extents, strides, byte offset
%DLTensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }

define internal void @read_tensor(ptr %found, ptr %plan, ptr %tensors, i64 %index) {
start:
  %value = getelementptr %Any, ptr %tensors, i64 %index
  %type = load i32, ptr %value
  %is_tensor = icmp eq i32 %type, 70  ; kTVMFFITensor
  br i1 %is_tensor, label %locate, label %refuse
locate:
  %object = call ptr @argument(ptr %tensors, i64 %index)
  %fields = getelementptr i8, ptr %object, i64 24  ; past the TVMFFIObject
  %tensor = load %DLTensor, ptr %fields
  %device = extractvalue %DLTensor %tensor, 1
  %on_cpu = icmp eq i32 %device, 1
  br i1 %on_cpu, label %read, label %refuse
read:
  %base = extractvalue %DLTensor %tensor, 0
  %rank = extractvalue %DLTensor %tensor, 3
  %packed_dtype = extractvalue %DLTensor %tensor, 4
  %extents = extractvalue %DLTensor %tensor, 5
  %strides = extractvalue %DLTensor %tensor, 6
  %offset = extractvalue %DLTensor %tensor, 7
  %data = getelementptr i8, ptr %base, i64 %offset
  %dtype = zext i32 %packed_dtype to i64
  call void @report(ptr %found, ptr %data, i64 %dtype, i32 0, i32 %rank, ptr %extents, ptr %strides)
  ret void
refuse:
  store ptr null, ptr %found
  ret void
}

define internal void @report(ptr %found, ptr %data, i64 %dtype, i32 %flags, i32 %rank, ptr %extents, ptr %strides) {
  %with_data = insertvalue %Found poison, ptr %data, 0
  %with_dtype = insertvalue %Found %with_data, i64 %dtype, 1
  %with_flags = insertvalue %Found %with_dtype, i32 %flags, 2
  %with_rank = insertvalue %Found %with_flags, i32 %rank, 3
  %with_extents = insertvalue %Found %with_rank, ptr %extents, 4
  %with_strides = insertvalue %Found %with_extents, ptr %strides, 5
  store %Found %with_strides, ptr %found
  ret void
}

define internal i32 @run_planned(ptr %plan_address, ptr %read, ptr %arrays, i64 %length, ptr %result) {
start:
  %found = alloca %Found
  %plan = load %Plan, ptr %plan_address
  %count = extractvalue %Plan %plan, 0
  %expectations = extractvalue %Plan %plan, 1
  %pair_count = extractvalue %Plan %plan, 2
  %pairs = extractvalue %Plan %plan, 3
  %addresses = alloca ptr, i64 %count
  %all_there = icmp eq i64 %length, %count
  br i1 %all_there, label %next_array, label %miss
next_array:
  %i = phi i64 [ 0, %start ], [ %after_i, %check_array ]
  %arrays_left = icmp ult i64 %i, %count
  br i1 %arrays_left, label %check_array, label %next_pair
check_array:
  call void %read(ptr %found, ptr %plan_address, ptr %arrays, i64 %i)
  %data = load ptr, ptr %found
  %slot = getelementptr ptr, ptr %addresses, i64 %i
  store ptr %data, ptr %slot
  %expected = getelementptr %Expected, ptr %expectations, i64 %i
  %matches = call i1 @matches(ptr %found, ptr %expected)
  %after_i = add i64 %i, 1
  br i1 %matches, label %next_array, label %miss
next_pair:
  %p = phi i64 [ 0, %next_array ], [ %after_p, %check_pair ]
  %pairs_left = icmp ult i64 %p, %pair_count
  br i1 %pairs_left, label %check_pair, label %run
check_pair:
  %pair = getelementptr %Pair, ptr %pairs, i64 %p
  %safe = call i1 @apart(ptr %pair, ptr %addresses)
  %after_p = add i64 %p, 1
  br i1 %safe, label %next_pair, label %miss
run:
  %status = call i32 @run_kernel(ptr %addresses)
  store %Any { i32 2, i32 0, i64 1 }, ptr %result  ; True
  ret i32 %status
miss:
  ret i32 0
}

define internal i1 @matches(ptr %found_address, ptr %expected_address) {
start:
  %found = load %Found, ptr %found_address
  %expected = load %Expected, ptr %expected_address
  %data = extractvalue %Found %found, 0
  %is_array = icmp ne ptr %data, null
  br i1 %is_array, label %compare, label %differs
compare:
  %dtype = extractvalue %Found %found, 1
  %expected_dtype = extractvalue %Expected %expected, 0
  %wrong_dtype = xor i64 %dtype, %expected_dtype
  %narrow_flags = extractvalue %Found %found, 2
  %flags = zext i32 %narrow_flags to i64
  %cleared_flags = xor i64 %flags, -1
  %required_flags = extractvalue %Expected %expected, 1
  %missing_flags = and i64 %required_flags, %cleared_flags
  %address = ptrtoint ptr %data to i64
  %alignment_mask = extractvalue %Expected %expected, 2
  %misalignment = and i64 %address, %alignment_mask
  %narrow_rank = extractvalue %Found %found, 3
  %rank = zext i32 %narrow_rank to i64
  %expected_rank = extractvalue %Expected %expected, 3
  %wrong_rank = xor i64 %rank, %expected_rank
  %wrong_type = or i64 %wrong_dtype, %wrong_rank
  %wrong_memory = or i64 %missing_flags, %misalignment
  %wrong = or i64 %wrong_type, %wrong_memory
  %alike = icmp eq i64 %wrong, 0
  %extents = extractvalue %Found %found, 4
  %strides = extractvalue %Found %found, 5
  %axes = extractvalue %Expected %expected, 4
  br i1 %alike, label %next_axis, label %differs
next_axis:
  %a = phi i64 [ 0, %compare ], [ %after_a, %check_axis ]
  %axes_left = icmp ult i64 %a, %rank
  br i1 %axes_left, label %check_strides, label %same
check_strides:
  %has_strides = icmp ne ptr %strides, null  ; older DLPack may leave them out
  br i1 %has_strides, label %check_axis, label %differs
check_axis:
  %extent_field = getelementptr i64, ptr %extents, i64 %a
  %extent = load i64, ptr %extent_field
  %stride_field = getelementptr i64, ptr %strides, i64 %a
  %stride = load i64, ptr %stride_field
  %axis_field = getelementptr %Axis, ptr %axes, i64 %a
  %axis = load %Axis, ptr %axis_field
  %expected_extent = extractvalue %Axis %axis, 0
  %expected_stride = extractvalue %Axis %axis, 1
  %same_extent = icmp eq i64 %extent, %expected_extent
  %same_stride = icmp eq i64 %stride, %expected_stride
  %never_stepped = icmp eq i64 %extent, 1
  %good_stride = or i1 %same_stride, %never_stepped
  %same_axis = and i1 %same_extent, %good_stride
  %after_a = add i64 %a, 1
  br i1 %same_axis, label %next_axis, label %differs
same:
  ret i1 true
differs:
  ret i1 false
}

define internal i1 @apart(ptr %pair_address, ptr %addresses) {
  %pair = load %Pair, ptr %pair_address
  %first_index = extractvalue %Pair %pair, 0
  %second_index = extractvalue %Pair %pair, 1
  %first_bytes = extractvalue %Pair %pair, 2
  %second_bytes = extractvalue %Pair %pair, 3
  %in_place = extractvalue %Pair %pair, 4
  %first_slot = getelementptr i64, ptr %addresses, i64 %first_index
  %first = load i64, ptr %first_slot
  %second_slot = getelementptr i64, ptr %addresses, i64 %second_index
  %second = load i64, ptr %second_slot
  %first_end = add i64 %first, %first_bytes
  %second_end = add i64 %second, %second_bytes
  %before = icmp ule i64 %first_end, %second
  %after = icmp ule i64 %second_end, %first
  %disjoint = or i1 %before, %after
  %coincide = icmp eq i64 %first, %second
  %may_coincide = icmp ne i64 %in_place, 0
  %allowed = and i1 %coincide, %may_coincide
  %safe = or i1 %disjoint, %allowed
  ret i1 %safe
}
