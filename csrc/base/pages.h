// Faulting in the small pages of a large fresh block takes longer than computing what goes in them.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <cstdint>

namespace pairkit {

inline void ask_for_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 4096, kWorthwhile = 4 << 20;
  const uintptr_t skipped = -address % kPage;
  if (bytes >= kWorthwhile) madvise(reinterpret_cast<void*>(address + skipped), bytes - skipped, MADV_HUGEPAGE);
#endif
}

}  // namespace pairkit
