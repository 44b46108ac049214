; Conversions of bfloat16 for CPUs with AVX512-BF16. TVM inlines them.

; Rounds two vectors to nearest even, but takes a denormal for zero.
define <32 x i16> @te_ops_narrow(<16 x float> %low, <16 x float> %high) {
  %rounded = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(
      <16 x float> %high, <16 x float> %low)
  %bits = bitcast <32 x bfloat> %rounded to <32 x i16>
  ret <32 x i16> %bits
}

; A bit for each lane that holds a denormal. `llvm.is.fpclass` would take three instructions.
define i16 @te_ops_denormals(<16 x float> %values) {
  %lanes = call <16 x i1> @llvm.x86.avx512.fpclass.ps.512(<16 x float> %values, i32 32)
  %bits = bitcast <16 x i1> %lanes to i16
  ret i16 %bits
}

; One permutation of the bits and zeros. The fence hides which, or LLVM would extend and shift.
define <16 x float> @te_ops_widen(<16 x i16> %bits) {
  %padded = call <32 x i16> @llvm.vector.insert(<32 x i16> zeroinitializer, <16 x i16> %bits, i64 0)
  %high_halves = shl <16 x i32> <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7, i32 8,
      i32 9, i32 10, i32 11, i32 12, i32 13, i32 14, i32 15>, splat (i32 16)
  %halves = or <16 x i32> %high_halves, splat (i32 16)
  %as_floats = bitcast <16 x i32> %halves to <16 x float>
  %hidden = call <16 x float> @llvm.arithmetic.fence(<16 x float> %as_floats)
  %sources = bitcast <16 x float> %hidden to <32 x i16>
  %moved = call <32 x i16> @llvm.x86.avx512.permvar.hi.512(<32 x i16> %padded, <32 x i16> %sources)
  %wide = bitcast <32 x i16> %moved to <16 x float>
  ret <16 x float> %wide
}
