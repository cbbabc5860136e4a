// The exact arithmetic of the gatefit design @NAME@, whose numbers have the hash @HASH@.
//
@PORTS@
//
// Tensors are row-major. An Emulator holds all buffers and state, so use one for each thread or stream.
#ifndef GATEFIT_@NAME@_@HASH@
#define GATEFIT_@NAME@_@HASH@

@SUPPORT@
namespace gatefit_@NAME@ {
// The hash keeps the symbols of two trainings apart in one program.
inline namespace numbers_@HASH@ {
namespace detail {
using namespace gatefit::support_1;

@CONSTANTS@

class Emulator {
 public:
  static constexpr const char* hash = "@HASH@";
  // In numbers an event, a sample or a row.
  static constexpr std::array<std::size_t, @INPUT_COUNT@> input_sizes{@INPUT_SIZES@};
  static constexpr std::array<std::size_t, @OUTPUT_COUNT@> output_sizes{@OUTPUT_SIZES@};
  // The layers that can saturate.
  static constexpr std::array<const char*, @LAYER_COUNT@> layers{@LAYERS@};
  static constexpr std::size_t weight_count = @WEIGHT_COUNT@;

  Emulator() { @CONSTRUCT@ }

  // One event, or a stream's next sample. It returns whether a value saturated.
  // Bad input throws std::invalid_argument, and leaves a stream where it was.
  template <@TYPES@>
  bool run(@PARAMETERS@) {
    core_[0].run(@ARGUMENTS@);
    return std::find(saturated().begin(), saturated().end(), true) != saturated().end();
  }

  // The same, with a vector for each input and output.
  Tensors predict(const Tensors& in) {
    require(in.size() == input_sizes.size(), "gatefit: the number of inputs is wrong");
    @PREDICT@
    return out;
  }

  // For each of `layers`, whether it saturated in the last call.
  const std::array<bool, @LAYER_COUNT@>& saturated() const { return core_[0].saturated; }

  // Back to before a stream's first sample. Loaded weights stay.
  void reset() {
    core_[0].reset();
    @WARM_UP@
    core_[0].saturated = {};
  }
  @LOAD_WEIGHTS@

 private:
  struct Core {
    std::array<bool, @LAYER_COUNT@> saturated;
    @MEMBERS@
    @METHODS@
  };

  // On the heap, since the buffers of a large design would not fit on the stack.
  std::vector<Core> core_ = std::vector<Core>(1);
};

}  // namespace detail
using detail::Emulator;
}  // namespace numbers_@HASH@
}  // namespace gatefit_@NAME@
#endif
