#include "memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "threads.h"

namespace emulator {
namespace {

constexpr size_t kAlignment = 256;  // cuMemAlloc's
// Unused bytes on both sides of an allocation, so that an overrun does not land in the next one.
constexpr size_t kMargin = 4096;

struct History {
  Event write;  // At time 0 until the byte is initialised.
  Event reads;
};

constexpr Event kBeforeAnyLaunch = {1};

struct Allocation {
  const char* name;
  int device;
  char* start;
  std::vector<History> bytes;

  bool holds(const char* address, size_t size) const {
    return address >= start && address + size <= start + bytes.size();
  }
};

std::map<const char*, Allocation> allocations;  // by the address of the first margin
std::map<const void*, char*> shared_variables;
int current_device;
bool host_memory_is_trusted;

char* add_allocation(const char* name, size_t size, size_t alignment, int device) {
  size_t padded = (size / kAlignment + 2) * kAlignment + 2 * kMargin;
  char* base = static_cast<char*>(aligned_alloc(kAlignment, padded));
  // Aligned as promised and no better, so that luck hides nothing.
  char* start = base + kMargin + alignment % kAlignment;
  memset(start, 0xff, size);
  allocations[base] = {name, device, start, std::vector<History>(size)};
  return start;
}

// The allocation that `address` is in, or in a margin of.
Allocation* find(const void* address) {
  auto after = allocations.upper_bound(static_cast<const char*>(address));
  if (after == allocations.begin()) return nullptr;
  Allocation& found = std::prev(after)->second;
  return address < found.start + found.bytes.size() + kMargin ? &found : nullptr;
}

History* histories(const void* address, size_t size) {
  const char* first = static_cast<const char*>(address);
  Allocation* found = find(first);
  return found && found->holds(first, size) ? found->bytes.data() + (first - found->start) : nullptr;
}

// Adds a use to a byte's history, and returns what is wrong with it, if anything.
const char* record(History& byte, Use use) {
  bool both_atomic = use == Use::kAtomic && byte.write.atomic;
  if (use != Use::kWrite && byte.write.time == 0) return "uninitialised";
  if (!both_atomic && !happens_before_now(byte.write)) return "race with another thread's write";
  if (use == Use::kRead) {
    byte.reads = joined_with_now(byte.reads);
    return nullptr;
  }
  if (!happens_before_now(byte.reads)) return "race with another thread's read";
  byte.write = joined_with_now(byte.write);
  byte.write.atomic = use == Use::kAtomic;
  return nullptr;
}

}  // namespace

void* allocate(size_t size, size_t alignment, int device) {
  return add_allocation("global memory", size, alignment, device);
}

void release(void* address) {
  auto entry = std::prev(allocations.upper_bound(static_cast<char*>(address)));
  free(const_cast<char*>(entry->first));
  allocations.erase(entry);
}

void use_device(int device) { current_device = device; }

void trust_host_memory(bool trusted) { host_memory_is_trusted = trusted; }

bool mark_written(const void* address, size_t size) {
  History* first = histories(address, size);
  if (first) std::fill_n(first, size, History{kBeforeAnyLaunch, {}});
  return first;
}

bool is_written(const void* address, size_t size) {
  History* first = histories(address, size);
  return first && std::all_of(first, first + size, [](History& byte) { return byte.write.time; });
}

void* shared_variable(const void* key, const char* name, size_t size, size_t alignment) {
  char*& start = shared_variables[key];
  if (!start) start = add_allocation(name, size, alignment, current_device);
  return start;
}

void discard_shared_variables() {
  for (auto [key, start] : shared_variables) release(start);
  shared_variables.clear();
}

void check_access(const void* address, size_t size, size_t alignment, Use use) {
  const char* verb = use == Use::kRead ? "read" : "write";
  bool misaligned = uintptr_t(address) % alignment;
  if (is_private(address)) {
    if (misaligned) fault("misaligned: %zu-byte %s of a local variable", size, verb);
    return;
  }
  Allocation* found = find(address);
  if (!found && host_memory_is_trusted && address && !misaligned) return;
  if (!found) fault("out of bounds: %zu-byte %s far from any device memory", size, verb);

  ptrdiff_t offset = static_cast<const char*>(address) - found->start;
  const char* problem = nullptr;
  if (!found->holds(found->start + offset, size)) {
    problem = "out of bounds";
  } else if (misaligned) {
    problem = "misaligned";
  } else if (found->device != current_device) {
    problem = "on another device";
  }
  for (size_t i = 0; i < size && !problem; i++) problem = record(found->bytes[offset + i], use);
  if (problem) {
    fault("%s: %zu-byte %s at byte %td of %zu in %s", problem, size, verb, offset,
          found->bytes.size(), found->name);
  }
}

}  // namespace emulator
