; Runs a kernel's parallel loops: on PyTorch's threads, on our own, or on the caller's alone.
; Part of the glue, as entry.ll explains.

declare void @TVMFFIErrorMoveFromRaised(ptr)
declare void @TVMFFIErrorSetRaised(ptr)
declare i32 @TVMFFIObjectDecRef(ptr)

; One for the process, owned by te_ops._runtime.cpu.threads, which describes the fields.
%Pool = type { %Settings, ptr, ptr, i32, i32, i32, i32, [16 x i64], [16 x i64] }
; threads, smallest team, omp_get_max_threads, GOMP_parallel (null unless PyTorch's may be used)
%Settings = type { i32, i32, ptr, ptr }
; One parallel loop: body, closure, chunks, next chunk, free seats, the error of a failed chunk.
%Job = type { ptr, ptr, i32, i32, i32, ptr }
; The same for homes.ll: body, closure, homes, the chunks begun in each, what numbers a thread.
%Homes = type { ptr, ptr, i32, ptr, ptr }
; What TVM's loop body reads to find its share: a barrier (unused), the number of shares.
%Shares = type { ptr, i32 }

@pool = internal global ptr null
; Where the process keeps a pointer to the pthread_attr_t for new workers, or null for the default.
@attributes_slot = internal global ptr @no_attributes
@no_attributes = internal constant ptr null
; Where it keeps the functions that number a thread: one of PyTorch's team, and one of ours.
@numbering_slots = internal global ptr @no_numbering
@no_numbering = internal constant [2 x ptr] zeroinitializer
; The kernel calls through this slot. It is defined here too, for kernels with no parallel loop.
@__TVMBackendParallelLaunch = weak global ptr null
; A kernel with run-time extents sets this just before a loop. Callers may race for it, since no
; result depends on it.
@te_ops_loop_is_small = weak global i8 0

; install(pool[, attributes slot[, numbering slots]]): send the kernel's parallel loops to @launch.
define i32 @__tvm_ffi_install(ptr %self, ptr %args, i32 %count, ptr %result) {
start:
  %has_slot = icmp sgt i32 %count, 1
  br i1 %has_slot, label %keep_slot, label %connect
keep_slot:
  %slot = call ptr @argument(ptr %args, i64 1)
  store ptr %slot, ptr @attributes_slot
  %has_numbering = icmp sgt i32 %count, 2
  br i1 %has_numbering, label %keep_numbering, label %connect
keep_numbering:
  %numbering = call ptr @argument(ptr %args, i64 2)
  store ptr %numbering, ptr @numbering_slots
  br label %connect
connect:
  %pool = call ptr @argument(ptr %args, i64 0)
  store ptr %pool, ptr @pool
  store ptr @launch_in_default_mode, ptr @__TVMBackendParallelLaunch
  ; Workers outlive kernels, so all run the first kernel's @serve, which is never unloaded.
  %serve_field = getelementptr %Pool, ptr %pool, i32 0, i32 1
  cmpxchg ptr %serve_field, ptr null, ptr @serve seq_cst seq_cst
  ret i32 0
}

define internal i32 @launch_in_default_mode(ptr %body, ptr %closure, i32 %shares) {
  %status = call i32 @launch_through(ptr @launch, ptr %body, ptr %closure, i32 %shares)
  ret i32 %status
}

; Cuts a loop into 8 chunks a thread, so that a thread that starts late or runs slowly does less.
define internal i32 @launch(ptr %body, ptr %closure, i32 %unused) {
start:
  %job = alloca %Job
  %homes = alloca %Homes
  %pool = load ptr, ptr @pool
  %settings = load %Settings, ptr %pool
  %threads = extractvalue %Settings %settings, 0
  %has_one_thread = icmp eq i32 %threads, 1
  %announced = atomicrmw xchg ptr @te_ops_loop_is_small, i8 0 monotonic
  %is_small = icmp ne i8 %announced, 0
  %alone = or i1 %has_one_thread, %is_small
  %many = mul i32 %threads, 8
  %chunks = select i1 %alone, i32 1, i32 %many
  %with_body = insertvalue %Job zeroinitializer, ptr %body, 0
  %with_closure = insertvalue %Job %with_body, ptr %closure, 1
  %with_chunks = insertvalue %Job %with_closure, i32 %chunks, 2
  %with_seats = insertvalue %Job %with_chunks, i32 %threads, 4
  store %Job %with_seats, ptr %job
  br i1 %alone, label %serial, label %choose
serial:
  call void @work(ptr %job)
  br label %done
choose:
  %counters = alloca i32, i32 %threads
  %counters_bytes = mul i32 %threads, 4
  call void @llvm.memset(ptr %counters, i8 0, i32 %counters_bytes, i1 false)
  %homes.0 = insertvalue %Homes poison, ptr %body, 0
  %homes.1 = insertvalue %Homes %homes.0, ptr %closure, 1
  %homes.2 = insertvalue %Homes %homes.1, i32 %threads, 2
  %homes.3 = insertvalue %Homes %homes.2, ptr %counters, 3
  store %Homes %homes.3, ptr %homes
  %job.0 = insertvalue %Job %with_seats, ptr @run_nearest_chunk, 0
  %job.1 = insertvalue %Job %job.0, ptr %homes, 1
  store %Job %job.1, ptr %job
  %omp_parallel = extractvalue %Settings %settings, 3
  %has_openmp = icmp ne ptr %omp_parallel, null
  br i1 %has_openmp, label %size_team, label %own
size_team:
  %omp_team_size = extractvalue %Settings %settings, 2
  %team = call i32 %omp_team_size()
  %smallest_team = extractvalue %Settings %settings, 1
  %enough = icmp sge i32 %team, %smallest_team
  br i1 %enough, label %openmp, label %own
openmp:
  call void @number_threads(ptr %homes, i32 0)
  ; Always the whole team: asking for another size makes OpenMP end and start threads.
  call void %omp_parallel(ptr @work, ptr %job, i32 0, i32 0)
  br label %done
own:
  call void @number_threads(ptr %homes, i32 1)
  call void @share(ptr %pool, ptr %job, i32 %threads)
  br label %done
done:
  %error_field = getelementptr %Job, ptr %job, i32 0, i32 5
  %error = load ptr, ptr %error_field
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %succeed, label %raise
succeed:
  ret i32 0
raise:
  call void @TVMFFIErrorSetRaised(ptr %error)
  call i32 @TVMFFIObjectDecRef(ptr %error)
  ret i32 -1
}

define internal void @number_threads(ptr %homes, i32 %kind) {
  %slots = load ptr, ptr @numbering_slots
  %slot = getelementptr ptr, ptr %slots, i32 %kind
  %given = load ptr, ptr %slot
  %is_null = icmp eq ptr %given, null
  %function = select i1 %is_null, ptr @no_number, ptr %given
  %field = getelementptr %Homes, ptr %homes, i32 0, i32 4
  store ptr %function, ptr %field
  ret void
}

; Takes a seat if one is free, then chunks until none is left.
define internal void @work(ptr %job) {
start:
  %shares = alloca %Shares
  %raised = alloca ptr
  %body = load ptr, ptr %job
  %closure_field = getelementptr %Job, ptr %job, i32 0, i32 1
  %closure = load ptr, ptr %closure_field
  %chunks_field = getelementptr %Job, ptr %job, i32 0, i32 2
  %chunks = load i32, ptr %chunks_field
  %next_field = getelementptr %Job, ptr %job, i32 0, i32 3
  %seats_field = getelementptr %Job, ptr %job, i32 0, i32 4
  %counted = insertvalue %Shares zeroinitializer, i32 %chunks, 1
  store %Shares %counted, ptr %shares
  %seats = atomicrmw sub ptr %seats_field, i32 1 monotonic
  %seated = icmp sgt i32 %seats, 0
  br i1 %seated, label %take, label %done
take:
  %chunk = atomicrmw add ptr %next_field, i32 1 monotonic
  %exists = icmp slt i32 %chunk, %chunks
  br i1 %exists, label %run, label %done
run:
  %status = call i32 %body(i32 %chunk, ptr %shares, ptr %closure)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %take, label %failed
failed:
  ; An error belongs to the thread that raised it, so hand it to the caller's. The last one stays.
  call void @TVMFFIErrorMoveFromRaised(ptr %raised)
  %error = load ptr, ptr %raised
  %error_field = getelementptr %Job, ptr %job, i32 0, i32 5
  %earlier = atomicrmw xchg ptr %error_field, ptr %error acq_rel
  call i32 @TVMFFIObjectDecRef(ptr %earlier)
  br label %done
done:
  ret void
}

; ---- Our own workers -----------------------------------------------------------------------------
; TVM's pool will not do: a forked child of a process that has used it hangs, at the latest in exit.

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()

; Posts a job and works on it. Only workers that have joined are waited for, not those still waking.
define internal void @share(ptr %pool, ptr %job, i32 %threads) {
start:
  %job_field = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %taken_field = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %joined_field = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %posts_field = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %posted = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %taken = atomicrmw xchg ptr %taken_field, i32 1 seq_cst
  %free = icmp eq i32 %taken, 0
  br i1 %free, label %post, label %alone
alone:  ; Another caller has the workers, so the CPUs are busy as it is.
  call void @work(ptr %job)
  ret void
post:
  call void @hire(ptr %pool, i32 %threads)
  store atomic ptr %job, ptr %job_field seq_cst, align 8
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %posts_field, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %posted)
  call void @work(ptr %job)
  store atomic ptr null, ptr %job_field seq_cst, align 8
  br label %check
check:
  %joined = load atomic i32, ptr %joined_field seq_cst, align 4
  %all_left = icmp eq i32 %joined, 0
  br i1 %all_left, label %release, label %wait
wait:
  call i32 @sched_yield()
  br label %check
release:
  store atomic i32 0, ptr %taken_field seq_cst, align 4
  ret void
}

; Starts workers until, with the caller, there are enough. If the system refuses, fewer will do.
define internal void @hire(ptr %pool, i32 %threads) {
start:
  %handle = alloca ptr
  %serve_field = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %serve = load ptr, ptr %serve_field
  %workers_field = getelementptr %Pool, ptr %pool, i32 0, i32 4
  br label %count
count:
  %workers = load i32, ptr %workers_field
  %one_more = add i32 %workers, 1
  %too_few = icmp slt i32 %one_more, %threads
  br i1 %too_few, label %create, label %done
create:
  %slot = load ptr, ptr @attributes_slot
  %attributes = load ptr, ptr %slot
  %error = call i32 @pthread_create(ptr %handle, ptr %attributes, ptr %serve, ptr %pool)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %record, label %done
record:
  store i32 %one_more, ptr %workers_field
  br label %count
done:
  ret void
}

; A worker's life: join the job that is posted, if it still is, and wait for the next.
define internal ptr @serve(ptr %pool) {
start:
  %job_field = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %joined_field = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %posts_field = getelementptr %Pool, ptr %pool, i32 0, i32 6
  br label %join
join:
  %seen = load atomic i32, ptr %posts_field seq_cst, align 4
  atomicrmw add ptr %joined_field, i32 1 seq_cst
  %job = load atomic ptr, ptr %job_field seq_cst, align 8
  %is_posted = icmp ne ptr %job, null
  br i1 %is_posted, label %help, label %leave
help:
  call void @work(ptr %job)
  br label %leave
leave:
  atomicrmw sub ptr %joined_field, i32 1 seq_cst
  call void @await_post(ptr %pool, i32 %seen)
  br label %join
}

; Yields 100 times, some 50 microseconds, which bridges the passes of one kernel. Then it sleeps.
define internal void @await_post(ptr %pool, i32 %seen) {
start:
  %posts_field = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %posted = getelementptr %Pool, ptr %pool, i32 0, i32 8
  br label %poll
poll:
  %tries = phi i32 [ 0, %start ], [ %more_tries, %yield ]
  %posts = load atomic i32, ptr %posts_field seq_cst, align 4
  %news = icmp ne i32 %posts, %seen
  br i1 %news, label %done, label %yield
yield:
  call i32 @sched_yield()
  %more_tries = add i32 %tries, 1
  %patient = icmp ult i32 %more_tries, 100
  br i1 %patient, label %poll, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr %mutex)
  br label %check
check:
  %posts_now = load atomic i32, ptr %posts_field seq_cst, align 4
  %news_now = icmp ne i32 %posts_now, %seen
  br i1 %news_now, label %unlock, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %posted, ptr %mutex)
  br label %check
unlock:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %done
done:
  ret void
}
