// What has been prepared from one tensor of rows, for Python to keep between searches. It goes with that tensor's
// values, and one measure.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>

#define PK_STRING(name) #name
#define PK_STORE_NAME(isa) "pairkit.store." PK_STRING(isa)

namespace pairkit {

class Store {
 public:
  // Each instruction set has its own layouts.
  static constexpr const char* kCapsule = PK_STORE_NAME(PAIRKIT_ISA);
  using Key = std::array<int64_t, 6>;

  // No lock is held while make() runs, as that may take the GIL. Threads that race each make their own.
  template <class Kept, class Make>
  std::shared_ptr<const Kept> find(const Key& key, Make make) {
    std::unique_lock lock(mutex_);
    if (const auto found = kept_.find(key); found != kept_.end())
      return std::static_pointer_cast<const Kept>(found->second);
    lock.unlock();
    std::shared_ptr<const Kept> made = make();
    lock.lock();
    kept_.emplace(key, made);
    return made;
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<const void>> kept_;
};

}  // namespace pairkit
