; Writes an array with non-temporal stores, which saves reading its old contents. x86 only.
;
; Such stores must fill whole aligned cache lines. Results that do not are staged in a small buffer
; that is aligned as their destination is, and leave it a few lines at a time. TVM inlines all of this.

; The line that the buffer's first byte belongs to, and the first and last + 1 of its bytes in use.
%Stream = type { ptr, i64, i64 }

; LLVM would make an ordinary store of this: if it saw that the line is of float16, which the fence
; hides, or by merging it with a store in another branch, which `volatile` forbids.
define void @te_ops_bypass_store(ptr %line, <16 x float> %data) {
  %opaque = call <16 x float> @llvm.arithmetic.fence(<16 x float> %data)
  store volatile <16 x float> %opaque, ptr %line, align 64, !nontemporal !{i32 1}
  ret void
}

define void @te_ops_bypass_open(ptr %stream) {
  store %Stream zeroinitializer, ptr %stream
  ret void
}

; Where in the buffer to put the results that belong at %target.
define ptr @te_ops_bypass_reserve(ptr %stream, ptr %stage, ptr %target) {
start:
  %state = load %Stream, ptr %stream
  %line = extractvalue %Stream %state, 0
  %end = extractvalue %Stream %state, 2
  %expected = getelementptr i8, ptr %line, i64 %end
  %follows = icmp eq ptr %target, %expected
  br i1 %follows, label %done, label %jump, !prof !{!"branch_weights", i32 100, i32 1}
jump:
  call void @te_ops_bypass_drain(ptr %stream, ptr %stage)
  %address = ptrtoint ptr %target to i64
  %within = and i64 %address, 63
  %back = sub i64 0, %within
  %new_line = getelementptr i8, ptr %target, i64 %back
  call void @te_ops_bypass_set(ptr %stream, ptr %new_line, i64 %within, i64 %within)
  br label %done
done:
  %offset = phi i64 [ %end, %start ], [ %within, %jump ]
  %place = getelementptr i8, ptr %stage, i64 %offset
  ret ptr %place
}

; Counts so many bytes as staged, and sends the whole lines once there are %batch bytes.
define void @te_ops_bypass_commit(ptr %stream, ptr %stage, i64 %bytes, i64 %batch) {
start:
  %end_field = getelementptr %Stream, ptr %stream, i32 0, i32 2
  %old_end = load i64, ptr %end_field
  %end = add i64 %old_end, %bytes
  store i64 %end, ptr %end_field
  %enough = icmp uge i64 %end, %batch
  br i1 %enough, label %send, label %done
send:
  call void @te_ops_bypass_send(ptr %stream, ptr %stage)
  br label %done
done:
  ret void
}

; The fence orders these stores before the one that tells another thread that the task is done.
define void @te_ops_bypass_close(ptr %stream, ptr %stage) {
  call void @te_ops_bypass_drain(ptr %stream, ptr %stage)
  call void asm sideeffect "sfence", "~{memory}"()
  ret void
}

; Sends every line that has been filled to its end, and moves the rest to the front of the buffer.
define void @te_ops_bypass_send(ptr %stream, ptr %stage) {
start:
  %state = load %Stream, ptr %stream
  %line = extractvalue %Stream %state, 0
  %first = extractvalue %Stream %state, 1
  %end = extractvalue %Stream %state, 2
  %whole = and i64 %end, -64
  %aligned = icmp eq i64 %first, 0
  br i1 %aligned, label %check, label %head, !prof !{!"branch_weights", i32 100, i32 1}
head:
  call void @te_ops_bypass_copy(ptr %line, ptr %stage, i64 %first, i64 64)
  br label %check
check:
  %offset = phi i64 [ 0, %start ], [ 64, %head ], [ %next, %body ]
  %from = getelementptr i8, ptr %stage, i64 %offset
  %to = getelementptr i8, ptr %line, i64 %offset
  %data = load <16 x float>, ptr %from, align 64
  %more = icmp ult i64 %offset, %whole
  br i1 %more, label %body, label %done
body:
  store <16 x float> %data, ptr %to, align 64, !nontemporal !{i32 1}
  %next = add i64 %offset, 64
  br label %check, !llvm.loop !0
done:
  store <16 x float> %data, ptr %stage, align 64
  %rest = and i64 %end, 63
  call void @te_ops_bypass_set(ptr %stream, ptr %to, i64 0, i64 %rest)
  ret void
}

; Sends all that is staged. The caller must then set the stream anew.
define void @te_ops_bypass_drain(ptr %stream, ptr %stage) {
start:
  %end_field = getelementptr %Stream, ptr %stream, i32 0, i32 2
  %staged = load i64, ptr %end_field
  %has_line = icmp uge i64 %staged, 64
  br i1 %has_line, label %lines, label %check
lines:
  call void @te_ops_bypass_send(ptr %stream, ptr %stage)
  br label %check
check:
  %state = load %Stream, ptr %stream
  %line = extractvalue %Stream %state, 0
  %first = extractvalue %Stream %state, 1
  %end = extractvalue %Stream %state, 2
  %has_tail = icmp ult i64 %first, %end
  br i1 %has_tail, label %tail, label %done
tail:
  call void @te_ops_bypass_copy(ptr %line, ptr %stage, i64 %first, i64 %end)
  br label %done
done:
  ret void
}

; Part of a line, by ordinary stores. A call to memcpy would make the loop spill its registers.
define void @te_ops_bypass_copy(ptr %line, ptr %stage, i64 %first, i64 %end) {
  %to = getelementptr i8, ptr %line, i64 %first
  %from = getelementptr i8, ptr %stage, i64 %first
  %count = sub i64 %end, %first
  call { ptr, ptr, i64 } asm sideeffect "rep movsb", "={di},={si},={cx},0,1,2,~{memory}"(
      ptr %to, ptr %from, i64 %count)
  ret void
}

define void @te_ops_bypass_set(ptr %stream, ptr %line, i64 %first, i64 %end) {
  %with_line = insertvalue %Stream poison, ptr %line, 0
  %with_first = insertvalue %Stream %with_line, i64 %first, 1
  %state = insertvalue %Stream %with_first, i64 %end, 2
  store %Stream %state, ptr %stream
  ret void
}

!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}
