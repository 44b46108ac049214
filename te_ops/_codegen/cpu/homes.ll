; Gives a thread the same part of every parallel loop, its home, so that it finds in its own cache
; what it left there in the last one. In PyTorch's team that is the part which PyTorch gives it too.
; A thread that has finished its home helps with the next. Part of the glue, as entry.ll explains.
;
; This is a loop's body, and not the workers' business, since their code may be an earlier release's.

; Runs one chunk that has not begun. There are as many calls as chunks, so there always is one.
define internal i32 @run_nearest_chunk(i32 %unused, ptr %shares, ptr %homes_address) {
start:
  %homes = load %Homes, ptr %homes_address
  %body = extractvalue %Homes %homes, 0
  %closure = extractvalue %Homes %homes, 1
  %count = extractvalue %Homes %homes, 2
  %counters = extractvalue %Homes %homes, 3
  %number_thread = extractvalue %Homes %homes, 4
  %counted = load %Shares, ptr %shares
  %chunks = extractvalue %Shares %counted, 1
  %size = udiv i32 %chunks, %count
  %thread = call i32 %number_thread()
  br label %try
try:
  %wanted = phi i32 [ %thread, %start ], [ %next, %try ]
  %home = urem i32 %wanted, %count
  %counter = getelementptr i32, ptr %counters, i32 %home
  %begun = atomicrmw add ptr %counter, i32 1 monotonic
  %next = add i32 %home, 1
  %has_one = icmp ult i32 %begun, %size
  br i1 %has_one, label %run, label %try
run:
  %first = mul i32 %home, %size
  %chunk = add i32 %first, %begun
  %status = call i32 %body(i32 %chunk, ptr %shares, ptr %closure)
  ret i32 %status
}

; Where threads cannot be told apart, all start at the first home.
define internal i32 @no_number() {
  ret i32 0
}
