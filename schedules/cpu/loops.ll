; What TIR cannot say about a loop whose length is known only at run time. TVM inlines all of this.

@te_ops_loop_is_small = weak global i8 0

; Tells the launcher, in launch.ll, whether the next parallel loop is too small to wake threads for.
; TVM passes a launcher nothing of the kind, and a serial copy of the loop would double the code.
define void @te_ops_announce_loop(i8 %is_small) {
  store atomic i8 %is_small, ptr @te_ops_loop_is_small monotonic, align 1
  ret void
}

declare void @llvm.sideeffect()

; Keeps LLVM from unrolling the loops around it, and becomes no instruction. LLVM would make up to
; nine copies of a body that the rules have unrolled already, even if it runs only once or twice.
define void @te_ops_keep_rolled() {
  call void @llvm.sideeffect() noduplicate
  ret void
}
