// The kinds of one family of records, by name. Each kind lists itself, in its own file, as the module loads.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace pairkit {

template <class Kind>
class Table {
 public:
  static const std::vector<Kind>& all() { return kinds(); }

  __attribute__((noinline, cold)) static bool add(Kind kind) {
    kinds().push_back(std::move(kind));
    return true;
  }

  __attribute__((noinline)) static const Kind& find(std::string_view name) {
    for (const Kind& kind : all()) {
      if (kind.name == name) return kind;
    }
    throw std::invalid_argument(
        std::string("the native kernels have no ").append(Kind::kFamily).append(" named '").append(name).append("'"));
  }

 private:
  static std::vector<Kind>& kinds() {
    static std::vector<Kind> listed;
    return listed;
  }
};

// One for each type that is computed in.
template <template <class> class Of>
struct PerType {
  Of<float> narrow;
  Of<double> wide;

  template <class T>
  Of<T> get() const {
    if constexpr (sizeof(T) == sizeof(float)) return narrow;
    if constexpr (sizeof(T) == sizeof(double)) return wide;
  }
};

}  // namespace pairkit
