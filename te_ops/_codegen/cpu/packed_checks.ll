; What a packed kernel checks its tensors with. Each function is safe on any arguments.

; The length of an axis, or -1 if there is no such axis.
define internal i64 @check.length(ptr %tensors, i64 %index, i32 %axis) {
start:
  %address = alloca %Found
  store %Found zeroinitializer, ptr %address
  call void @read_tensor(ptr %address, ptr null, ptr %tensors, i64 %index)
  %found = load %Found, ptr %address
  %rank = extractvalue %Found %found, 3
  %is_there = icmp slt i32 %axis, %rank
  br i1 %is_there, label %read, label %missing
read:
  %extents = extractvalue %Found %found, 4
  %field = getelementptr i64, ptr %extents, i32 %axis
  %length = load i64, ptr %field
  ret i64 %length
missing:
  ret i64 -1
}

; Whether a tensor is as the other arguments say. It stores the tensor's address in %slot.
define internal i1 @check.fits(ptr %tensors, i64 %index, ptr %slot, i64 %dtype, i64 %alignment_mask, i64 %rank, ptr %axes) {
  %found = alloca %Found
  %expected = alloca %Expected
  call void @read_tensor(ptr %found, ptr null, ptr %tensors, i64 %index)
  %data = load ptr, ptr %found
  store ptr %data, ptr %slot
  %with_dtype = insertvalue %Expected zeroinitializer, i64 %dtype, 0
  %with_mask = insertvalue %Expected %with_dtype, i64 %alignment_mask, 2
  %with_rank = insertvalue %Expected %with_mask, i64 %rank, 3
  %with_axes = insertvalue %Expected %with_rank, ptr %axes, 4
  store %Expected %with_axes, ptr %expected
  %matches = call i1 @matches(ptr %found, ptr %expected)
  ret i1 %matches
}

; ---- Formulas of the extents ---------------------------------------------------------------------
; Their operands are the lengths of tensors that exist, so they are far from overflow.

define internal i64 @check.add(i64 %a, i64 %b) {
  %sum = add i64 %a, %b
  ret i64 %sum
}

define internal i64 @check.multiply(i64 %a, i64 %b) {
  %product = mul i64 %a, %b
  ret i64 %product
}

define internal i64 @check.maximum(i64 %a, i64 %b) {
  %is_greater = icmp sgt i64 %a, %b
  %greater = select i1 %is_greater, i64 %a, i64 %b
  ret i64 %greater
}

; Where the divisor is not positive, some condition of the variant fails anyway.
define internal i64 @check.floor_divide(i64 %a, i64 %b) {
  %divisor = call i64 @check.maximum(i64 %b, i64 1)
  %truncated = sdiv i64 %a, %divisor
  %remainder = srem i64 %a, %divisor
  %correction = ashr i64 %remainder, 63
  %quotient = add i64 %truncated, %correction
  ret i64 %quotient
}

define internal i64 @check.count(i64 %a, i64 %most) {
  %has_most = icmp ne i64 %most, 0
  %is_greater = icmp sgt i64 %a, %most
  %is_over = and i1 %has_most, %is_greater
  %limited = select i1 %is_over, i64 %most, i64 %a
  %count = call i64 @check.maximum(i64 %limited, i64 1)
  ret i64 %count
}
