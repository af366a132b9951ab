// Both functions give None for whatever they do not recognise. The usual route then converts it, or says what is wrong.
#include "pairs/entry.h"

#include "pairs/computation.h"

namespace pairkit {
namespace {

// A call's tensors, as the caller has them.
struct Given {
  Array x1, x2, result, upstream;
  bool of_x1 = false, of_x2 = false;

  bool is_like(const Given& other) const {
    return of_x1 == other.of_x1 && of_x2 == other.of_x2 && x1.is_like(other.x1) && x2.is_like(other.x2) &&
           result.is_like(other.result) && upstream.is_like(other.upstream);
  }
};

// An outline's computation for tensors of one layout. It makes the outputs, and gives the engine its matrices.
class Entry {
 public:
  Entry(nb::handle outline, const Given& given)
      : key_(outline), outline_(outline.inc_ref().ptr()), dropped_(int(outline_.integer("dropped"))), given_(given) {}

  bool serves(nb::handle outline, const Given& given) const { return key_.is(outline) && given_.is_like(given); }
  // Others would hold much scratch, and would not notice being made again.
  bool is_small() { return computation_->plan().entry_cost * computation_->call().batch.entries() < kSerialWork; }

  // The result, or the two gradients.
  nb::object run(const Given& given, nb::handle allocate, int threads) {
    team_.emplace(threads, look_for_signals());
    nb::object result, of_x1 = nb::none(), of_x2 = nb::none();
    Array x1_gradient = given.x1, x2_gradient = given.x2;
    if (given.of_x1) of_x1 = allocate_as(allocate, x1_gradient);
    if (given.of_x2) of_x2 = allocate_as(allocate, x2_gradient);
    if (computation_) {
      Call& call = computation_->call();
      if (made_) result = allocate_as(allocate, made_);
      call.x1.data = given.x1.data, call.second.data = given.x2.data, call.upstream.data = given.upstream.data;
      call.result.data = (made_ ? made_ : given.result).data;
      for (Sum* sum : call.sums)
        sum->out.data = (made_ ? made_ : sum->side == Side::kX2 ? x2_gradient : x1_gradient).data;
    } else if (!prepare(of_x1, of_x2, allocate, result)) {
      return nb::none();
    }
    computation_->run();
    return made_ ? result : nb::make_tuple(nb::none(), of_x1, of_x2);
  }

 private:
  bool prepare(nb::handle of_x1, nb::handle of_x2, nb::handle allocate, nb::object& result) {
    Arguments arguments(*team_, outline_);
    arguments.x1 = given_.x1, arguments.second = given_.x2;
    if (!as_sets(arguments.x1, arguments.second)) return false;
    const auto make = [&](Array& array) {
      made_ = array, made_.dtype = given_.x1.dtype;
      for (int i = 0; i < dropped_; ++i) made_.remove(i - 2);
      require(made_.elements() != 0, "there are no pairs");
      result = allocate_as(allocate, made_);
      array = as_matrix(made_);
    };
    const std::function<void(Array&)> make_result = std::cref(make);
    nb::dict gradients;
    if (given_.upstream) {
      if (given_.of_x1) gradients["x1"] = of_x1;
      if (given_.of_x2) gradients["x2"] = of_x2;
      arguments.gradients = Outputs(gradients.ptr());
      arguments.upstream = as_matrix(given_.upstream), arguments.result = as_matrix(given_.result);
    } else {
      arguments.make_result = &make_result;
    }
    try {
      computation_.emplace(outline_, arguments);
    } catch (const std::invalid_argument&) {
      return false;
    }
    return true;
  }

  bool as_sets(Array& x1, Array& x2) const {
    if (outline_.flag("single_rows")) {
      const int64_t axis = outline_.integer("axis");
      if (std::min(x1.dims, x2.dims) < 1 || (axis != -1 && axis != std::max(x1.dims, x2.dims) - 1)) return false;
      x1.insert(-2), x2.insert(-2);
    }
    const Array& other = x2 ? x2 : x1;
    return std::min(x1.dims, other.dims) >= 2 && x1.dtype == other.dtype && x1.size(-1) == other.size(-1);
  }

  Array as_matrix(Array result) const {
    for (int i = dropped_ - 1; i >= 0 && result; --i) result.insert(i - 2);
    return result;
  }

  const nb::handle key_;
  const Fields outline_;
  const int dropped_;
  const Given given_;
  Array made_;  // forward's result
  std::optional<Team> team_;
  std::optional<Computation> computation_;
};

// The latest small calls, the last first. One that is running is not among them, so the GIL guards it all. They are
// never freed, as that could be after Python has ended.
auto& kept = *new std::vector<std::unique_ptr<Entry>>;
constexpr size_t kMostKept = 16;

nb::object run(nb::handle outline, const Given& given, nb::handle allocate, int threads) {
  const auto found = std::ranges::find_if(kept, [&](const auto& entry) { return entry->serves(outline, given); });
  std::unique_ptr<Entry> entry;
  if (found != kept.end()) entry = std::move(*found), kept.erase(found);
  if (!entry) entry = std::make_unique<Entry>(outline, given);
  nb::object outputs = entry->run(given, allocate, threads);
  if (outputs.is_none() || !entry->is_small()) return outputs;
  kept.insert(kept.begin(), std::move(entry));
  // Freeing an outline may let another thread in.
  if (kept.size() > kMostKept) entry = std::move(kept.back()), kept.pop_back();
  return outputs;
}

bool read_points(nb::handle x1, nb::handle x2, Given& given) {
  return read_plain(x1, given.x1) && (x2.is_none() || read_plain(x2, given.x2));
}

nb::object enter(nb::handle outline, nb::handle x1, nb::handle x2, nb::handle allocate, int threads) {
  Given given;
  return read_points(x1, x2, given) && !is_widened(given.x1.dtype) ? run(outline, given, allocate, threads)
                                                                   : nb::none();
}

// Gives what autograd takes: None for the outline, and then the gradients.
nb::object enter_backward(nb::handle outline, nb::handle x1, nb::handle x2, nb::handle result, nb::handle upstream,
                          bool of_x1, bool of_x2, nb::handle allocate, int threads) {
  Given given;
  given.of_x1 = of_x1, given.of_x2 = of_x2, given.result = read_tensor(result);
  const bool are_plain = read_points(x1, x2, given) && read_plain(upstream, given.upstream);
  return are_plain ? run(outline, given, allocate, threads) : nb::none();
}

}  // namespace

void bind_entry(nb::module_& module) {
  using nb::arg;
  module.def("enter", enter, arg(), arg().none(), arg().none(), arg(), arg());
  module.def("enter_backward", enter_backward, arg(), arg(), arg().none(), arg().none(), arg(), arg(), arg(), arg(),
             arg());
}

}  // namespace pairkit
