; The streaming loop that measures the memory roofline. It is written by hand so that it owes
; nothing to the schedules that it judges. roofline.py fills in the CPU and the loop's body.
;
;   while (ticket = atomic_add(next, 1)) < tickets:
;       for each 64 bytes of chunk number (ticket mod chunks):
;           value = the sum of the streams read;  store it to each stream written
;
; Every thread calls it with the address of the same job. It returns the sum of all that it read.

%job = type {
  i64,  ; next: the shared count of tickets taken
  ptr,  ; base: the first stream, aligned to 64 bytes
  i64,  ; stride: bytes from one stream to the next
  i64,  ; chunk: bytes in a chunk
  i64,  ; chunks: in a stream
  i64   ; tickets: chunks in all passes
}

; tvm-ffi's tagged value. Tag 1 is an integer.
%any = type { i64, i64 }

define i32 @__tvm_ffi_stream(ptr %handle, ptr %arguments, i32 %count, ptr %result) #0 {
entry:
  %job.at = getelementptr %any, ptr %arguments, i64 0, i32 1
  %job = load ptr, ptr %job.at
  %fields = load %job, ptr %job
  %base = extractvalue %job %fields, 1
  %stride = extractvalue %job %fields, 2
  %chunk = extractvalue %job %fields, 3
  %chunks = extractvalue %job %fields, 4
  %tickets = extractvalue %job %fields, 5
  br label %take

take:
  %seen = phi <16 x i32> [ zeroinitializer, %entry ], [ %seen.next, %step ]
  %ticket = atomicrmw add ptr %job, i64 1 monotonic
  %more = icmp slt i64 %ticket, %tickets
  br i1 %more, label %start, label %done

start:
  %index = urem i64 %ticket, %chunks
  %offset = mul i64 %index, %chunk
  %first = getelementptr i8, ptr %base, i64 %offset
  %last = getelementptr i8, ptr %first, i64 %chunk
  br label %step

step:
  %at.0 = phi ptr [ %first, %start ], [ %at.next, %step ]
  %seen.here = phi <16 x i32> [ %seen, %start ], [ %seen.next, %step ]
  %sum.0 = add <16 x i32> zeroinitializer, zeroinitializer
$body
  %seen.next = add <16 x i32> %seen.here, %sum.$reads
  %at.next = getelementptr i8, ptr %at.0, i64 64
  %finished = icmp eq ptr %at.next, %last
  br i1 %finished, label %take, label %step

done:
  fence seq_cst  ; Non-temporal stores must have left the core before the clock stops.
  %total = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %seen)
  %total.wide = zext i32 %total to i64
  %boxed = insertvalue %any { i64 1, i64 0 }, i64 %total.wide, 1
  store %any %boxed, ptr %result
  ret i32 0
}

declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

attributes #0 = { nounwind "target-cpu"="$cpu" }

!0 = !{i32 1}
