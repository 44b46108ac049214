; The mode for mode.ll: the bits in which MXCSR differs from its default, 0x1F80. They are
; flush-to-zero, denormals-are-zero, the rounding and the traps.

declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal i64 @read_mode() {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %register = load i32, ptr %slot
  %controls = and i32 %register, u0xFFC0  ; The rest only record exceptions.
  %changed = xor i32 %controls, u0x1F80
  %mode = zext i32 %changed to i64
  ret i64 %mode
}

define internal void @write_mode(i64 %mode) {
  %slot = alloca i32
  %changed = trunc i64 %mode to i32
  %register = xor i32 %changed, u0x1F80
  store i32 %register, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
