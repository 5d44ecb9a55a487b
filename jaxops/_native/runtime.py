"""The XLA handler around a kernel, and the team of threads that runs it.

The caller runs the kernel. At each `fork` it deals the items out to one slot for each thread, and
then works through every slot itself, so it never waits for a thread that has not started. A helper
may start after the call has returned, so the team lives on the heap and its last user frees it.

    team:  users (0), finished (8), helpers started (16), then a slot every 128 bytes
    slot:  items left (0), end of its items (8), function (16), argument (24), items not done (32)

Other offsets are those of `xla/ffi/api/c_api.h`, under `jax.ffi.include_dir()`.
"""

from collections.abc import Sequence
from string import Template

from jaxops._native.target import Target

_HELPERS = """
define internal ptr @at(ptr %base, i64 %offset) alwaysinline {
  %at = getelementptr i8, ptr %base, i64 %offset
  ret ptr %at
}
define internal ptr @field(ptr %base, i64 %offset) alwaysinline {
  %at = call ptr @at(ptr %base, i64 %offset)
  %value = load ptr, ptr %at
  ret ptr %value
}

; A large result is often freshly mapped, and faulting it in by small pages takes longer than the
; arithmetic. NumPy gives the same advice, MADV_HUGEPAGE, for its own arrays.
declare i32 @madvise(ptr, i64, i32)
define internal void @advise(ptr %buffer, i64 %bytes) alwaysinline {
  %address = ptrtoint ptr %buffer to i64
  %negated = sub i64 0, %address
  %skipped = and i64 %negated, 4095
  %start = call ptr @at(ptr %buffer, i64 %skipped)
  %left = sub i64 %bytes, %skipped
  %pages = and i64 %left, -4096
  call i32 @madvise(ptr %start, i64 %pages, i32 14)
  ret void
}
"""

_TEAM = Template("""
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
$declare_pause

define internal ptr @slot(ptr %team, i64 %number) alwaysinline {
  %slot = getelementptr [128 x i8], ptr %team, i64 %number, i64 128
  ret ptr %slot
}

; After a short spin, the core goes to whichever thread is being waited for.
define internal i64 @idle(i64 %spins) alwaysinline {
  %more = add i64 %spins, 1
  %long = icmp ugt i64 %spins, 200
  br i1 %long, label %yield, label %pause
pause:
  $pause
  ret i64 %more
yield:
  call i32 @sched_yield()
  ret i64 %more
}

; Runs items until no slot has any, starting with this thread's own slot.
define internal void @drain(ptr %team, i64 %thread) noinline {
entry:
  br label %visit
visit:
  %turn = phi i64 [0, %entry], [%next, %leave]
  %sum = add i64 %thread, %turn
  %number = urem i64 %sum, $threads
  %slot = call ptr @slot(ptr %team, i64 %number)
  br label %look
look:
  %seen = load atomic i64, ptr %slot monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %leave
claim:
  %left = atomicrmw sub ptr %slot, i64 1 acquire
  %won = icmp sgt i64 %left, 0
  br i1 %won, label %run, label %leave
run:
  %end.at = call ptr @at(ptr %slot, i64 8)
  %end = load i64, ptr %end.at
  %item = sub i64 %end, %left
  %function = call ptr @field(ptr %slot, i64 16)
  %argument = call ptr @field(ptr %slot, i64 24)
  call void %function(ptr %argument, i64 %item, i64 %thread)
  %pending = call ptr @at(ptr %slot, i64 32)
  atomicrmw sub ptr %pending, i64 1 release
  br label %look
leave:
  %next = add i64 %turn, 1
  %all = icmp eq i64 %next, $threads
  br i1 %all, label %done, label %visit
done:
  ret void
}

define internal void @fork(ptr %team, ptr %function, ptr %argument, i64 %count) noinline {
entry:
  br label %deal
deal:
  %number = phi i64 [0, %entry], [%next, %deal]
  %next = add i64 %number, 1
  %low = mul i64 %number, %count
  %high = mul i64 %next, %count
  %first = udiv i64 %low, $threads
  %end = udiv i64 %high, $threads
  %items = sub i64 %end, %first
  %slot = call ptr @slot(ptr %team, i64 %number)
  %end.at = call ptr @at(ptr %slot, i64 8)
  store i64 %end, ptr %end.at
  %function.at = call ptr @at(ptr %slot, i64 16)
  store ptr %function, ptr %function.at
  %argument.at = call ptr @at(ptr %slot, i64 24)
  store ptr %argument, ptr %argument.at
  %pending.at = call ptr @at(ptr %slot, i64 32)
  store atomic i64 %items, ptr %pending.at monotonic, align 8
  store atomic i64 %items, ptr %slot release, align 8
  %dealt = icmp eq i64 %next, $threads
  br i1 %dealt, label %work, label %deal
work:
  call void @drain(ptr %team, i64 0)
  br label %check
check:
  %checked = phi i64 [0, %work], [%checked, %wait], [%following, %advance]
  %spins = phi i64 [0, %work], [%spun, %wait], [0, %advance]
  %other = call ptr @slot(ptr %team, i64 %checked)
  %other.pending = call ptr @at(ptr %other, i64 32)
  %pending = load atomic i64, ptr %other.pending acquire, align 8
  %clear = icmp eq i64 %pending, 0
  br i1 %clear, label %advance, label %wait
wait:
  %spun = call i64 @idle(i64 %spins)
  br label %check
advance:
  %following = add i64 %checked, 1
  %all = icmp eq i64 %following, $threads
  br i1 %all, label %done, label %check
done:
  ret void
}

define internal void @leave(ptr %team) noinline {
  %users = atomicrmw sub ptr %team, i64 1 acq_rel
  %last = icmp eq i64 %users, 1
  br i1 %last, label %free, label %done
free:
  call void @free(ptr %team)
  ret void
done:
  ret void
}

define internal void @help(ptr %team) {
entry:
  %started = call ptr @at(ptr %team, i64 16)
  %before = atomicrmw add ptr %started, i64 1 monotonic
  %thread = add i64 %before, 1
  %slot = call ptr @slot(ptr %team, i64 %thread)
  %finished.at = call ptr @at(ptr %team, i64 8)
  br label %look
look:
  %spins = phi i64 [0, %entry], [0, %work], [%spun, %wait]
  %left = load atomic i64, ptr %slot monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %work, label %wait
work:
  call void @drain(ptr %team, i64 %thread)
  br label %look
wait:
  %spun = call i64 @idle(i64 %spins)
  %finished = load atomic i64, ptr %finished.at monotonic, align 8
  %going = icmp eq i64 %finished, 0
  br i1 %going, label %look, label %done
done:
  call void @leave(ptr %team)
  ret void
}

define internal void @run_with_team(ptr %frame, ptr %table) {
entry:
  %request = alloca {i64, ptr, ptr, ptr, ptr}
  %discard = alloca {i64, ptr, ptr}
  %spare = alloca [$words x i64], align 128
  %team = call ptr @aligned_alloc(i64 128, i64 $bytes)
  %failed = icmp eq ptr %team, null
  br i1 %failed, label %alone, label %start
alone:
  store [$words x i64] zeroinitializer, ptr %spare
  call void @run(ptr %table, ptr %spare)
  ret void
start:
  store [$words x i64] zeroinitializer, ptr %team
  store i64 $threads, ptr %team
  %api = call ptr @field(ptr %frame, i64 16)
  %context = call ptr @field(ptr %frame, i64 24)
  %schedule = call ptr @field(ptr %api, i64 136)
  %r1 = insertvalue {i64, ptr, ptr, ptr, ptr}
      {i64 40, ptr null, ptr null, ptr @help, ptr null}, ptr %context, 2
  %r2 = insertvalue {i64, ptr, ptr, ptr, ptr} %r1, ptr %team, 4
  store {i64, ptr, ptr, ptr, ptr} %r2, ptr %request
  br label %invite
invite:
  %invited = phi i64 [1, %start], [%next, %continue]
  %error = call ptr %schedule(ptr %request)
  %accepted = icmp eq ptr %error, null
  br i1 %accepted, label %continue, label %refused
refused:
  %d = insertvalue {i64, ptr, ptr} {i64 24, ptr null, ptr null}, ptr %error, 2
  store {i64, ptr, ptr} %d, ptr %discard
  %destroy = call ptr @field(ptr %api, i64 64)
  call void %destroy(ptr %discard)
  call void @leave(ptr %team)
  br label %continue
continue:
  %next = add i64 %invited, 1
  %all = icmp eq i64 %next, $threads
  br i1 %all, label %work, label %invite
work:
  call void @run(ptr %table, ptr %team)
  %finished = call ptr @at(ptr %team, i64 8)
  store atomic i64 1, ptr %finished monotonic, align 8
  call void @leave(ptr %team)
  ret void
}
""")

# The table ends with the address of the first operand's sizes.
_HANDLER = Template("""
define ptr @handler(ptr %frame) {
entry:
  %table = alloca [$entries x ptr]
  %extension = call ptr @field(ptr %frame, i64 8)
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %describe
describe:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version = call ptr @at(ptr %metadata, i64 24)
  store {i32, i32, i32} {i32 0, i32 3, i32 0}, ptr %version
  ret ptr null
execute:
  %operands = call ptr @field(ptr %frame, i64 72)
  %results = call ptr @field(ptr %frame, i64 112)
  $fill_table
  $run
  ret ptr null
}
""")
_ENTRY = Template("""
  %buffer$k = call ptr @field(ptr $buffers, i64 $place)
  %value$k = call ptr @field(ptr %buffer$k, i64 $member)
  %entry$k = getelementptr ptr, ptr %table, i64 $k
  store ptr %value$k, ptr %entry$k""")
_DATA, _SIZES = 24, 40
_HUGE_PAGE = 2**21


def team_bytes(threads: int) -> int:
    return 128 * (threads + 1)


def around(target: Target, operands: int, result_bytes: Sequence[int], threads: int) -> str:
    """The definitions of `@handler`, which calls `@run`, and of `@fork`."""
    entries = [("%operands", k, _DATA) for k in range(operands)]
    entries += [
        *(("%results", k, _DATA) for k in range(len(result_bytes))),
        ("%operands", 0, _SIZES),
    ]
    table = "".join(
        _ENTRY.substitute(k=k, buffers=buffers, place=8 * place, member=member)
        for k, (buffers, place, member) in enumerate(entries)
    )
    for k, size in enumerate(result_bytes, operands):
        if size >= 2 * _HUGE_PAGE and "linux" in target.triple:
            table += f"\n  call void @advise(ptr %value{k}, i64 {size})"
    run = "run_with_team(ptr %frame, ptr %table)" if threads > 1 else "run(ptr %table, ptr null)"
    handler = _HANDLER.substitute(entries=len(entries), fill_table=table, run=f"call void @{run}")
    if threads == 1:
        return _HELPERS + handler
    x86 = target.name != "neon"
    team = _TEAM.substitute(
        threads=threads,
        bytes=team_bytes(threads),
        words=team_bytes(threads) // 8,
        declare_pause="declare void @llvm.x86.sse2.pause()" * x86,
        pause="call void @llvm.x86.sse2.pause()" * x86,
    )
    return _HELPERS + team + handler
