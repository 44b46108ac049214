; Stands between a packed kernel and TVM's threads, so that they too run it as mode.ll says.

@launcher = internal constant ptr @launch_in_default_mode

define internal i32 @launch_in_default_mode(ptr %body, ptr %closure, i32 %shares) {
  %launch = load ptr, ptr @__TVMBackendParallelLaunch
  %status = call i32 @launch_through(ptr %launch, ptr %body, ptr %closure, i32 %shares)
  ret i32 %status
}
