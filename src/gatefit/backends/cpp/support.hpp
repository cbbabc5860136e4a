#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <vector>

#ifndef GATEFIT_SUPPORT_1
#define GATEFIT_SUPPORT_1
// At -O2, a loop that is too short to vectorise would else spend most of its time on counting.
#ifdef __GNUC__
#define GATEFIT_UNROLL _Pragma("GCC unroll 8")
#else
#define GATEFIT_UNROLL
#endif

namespace gatefit::support_1 {

using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using Tensors = std::vector<std::vector<double>>;

// A two's complement integer of N words, for the few values that need more than 64 bits.
template <int N>
struct Wide {
  using Word = std::uint32_t;
  Word words[N] = {};

  constexpr Wide() = default;
  constexpr Wide(i64 x) {
    for (int i = 0; i < N; ++i, x >>= 32) words[i] = static_cast<Word>(x);
  }
  template <int M>
  constexpr explicit Wide(const Wide<M>& x) {
    for (int i = 0; i < N; ++i) words[i] = x.word(i);
  }
  constexpr bool negative() const { return words[N - 1] >> 31; }
  constexpr Word word(int i) const { return i < 0 ? 0 : i < N ? words[i] : negative() ? ~Word{0} : 0; }
  constexpr std::uint64_t pair(int i) const { return std::uint64_t{word(i + 1)} << 32 | word(i); }

  template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
  constexpr explicit operator T() const { return static_cast<T>(pair(0)); }
  explicit operator double() const {
    const Wide size = negative() ? 0 - *this : *this;
    double sum = 0;
    for (int i = N - 1; i >= 0; --i) sum = sum * 0x1p32 + size.words[i];
    return negative() ? -sum : sum;
  }
  friend constexpr Wide operator~(Wide a) {
    for (Word& word : a.words) word = ~word;
    return a;
  }
  friend constexpr Wide operator&(Wide a, const Wide& b) {
    for (int i = 0; i < N; ++i) a.words[i] &= b.words[i];
    return a;
  }
  friend constexpr Wide operator+(Wide a, const Wide& b) {
    std::uint64_t carry = 0;
    for (int i = 0; i < N; ++i, carry >>= 32) a.words[i] = static_cast<Word>(carry = carry + a.words[i] + b.words[i]);
    return a;
  }
  friend constexpr Wide operator-(const Wide& a, const Wide& b) { return ~(~a + b); }
  friend constexpr Wide operator*(const Wide& a, const Wide& b) {
    Wide product;
    for (int i = 0; i < N; ++i) {
      std::uint64_t carry = 0;
      for (int j = 0; i + j < N; ++j, carry >>= 32) {
        carry += std::uint64_t{a.words[i]} * b.words[j] + product.words[i + j];
        product.words[i + j] = static_cast<Word>(carry);
      }
    }
    return product;
  }
  // A negative count shifts left.
  friend constexpr Wide operator>>(const Wide& a, int count) {
    Wide shifted;
    for (int i = 0; i < N; ++i) shifted.words[i] = static_cast<Word>(a.pair(i + (count >> 5)) >> (count & 31));
    return shifted;
  }
  friend constexpr Wide operator<<(const Wide& a, int count) { return a >> -count; }
  friend constexpr bool operator<(const Wide& a, const Wide& b) {
    for (int i = N - 1; i >= 0; --i)
      if (a.words[i] != b.words[i]) return a.negative() != b.negative() ? a.negative() : a.words[i] < b.words[i];
    return false;
  }
  friend constexpr bool operator!=(const Wide& a, const Wide& b) { return a < b || b < a; }
};

// In C++17 a negative number must not be shifted left.
template <class T>
constexpr T up(T x, int count) { return x * (T(1) << count); }
template <class T>
constexpr T larger(T a, T b) { return a < b ? b : a; }
template <class T>
constexpr T smaller(T a, T b) { return b < a ? b : a; }
template <class T>
constexpr T wrap(T x, T low, T span) { return ((x - low) & (span - 1)) + low; }

enum class Round { floor, ceiling, to_zero, from_zero, half_up, half_down, half_to_zero, half_from_zero, half_even };

// To a multiple of step, which is a power of two.
template <Round mode, class T>
constexpr T rounded(T x, T step) {
  const T mask = step - 1;
  const bool upward = mode == Round::ceiling || mode == Round::half_up ||
                      ((mode == Round::to_zero || mode == Round::half_to_zero) && x < 0) ||
                      ((mode == Round::from_zero || mode == Round::half_from_zero) && 0 < x) ||
                      (mode == Round::half_even && (x & step) != 0);
  if constexpr (mode < Round::half_up) return (x + (upward ? mask : T(0))) & ~mask;
  else return (x + ((upward ? step : mask) >> 1)) & ~mask;
}

// It tests the bits, since -ffast-math drops std::isfinite.
inline double checked(double x) {
  std::uint64_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  if ((bits >> 52 & 0x7ff) == 0x7ff) throw std::invalid_argument("gatefit: an input is NaN or infinite");
  return x;
}

// A real number, in units of a port's step, to a whole one. Past 2^58 it keeps only its sign and low bits.
template <Round mode>
inline i64 whole(double x) {
  if (const double size = std::fabs(x); size >= 0x1p52) {
    const i64 low_bits = size < 0x1p120 ? static_cast<i64>(std::fmod(size, 0x1p58)) : 0;
    return (x < 0 ? -1 : 1) * (low_bits + (i64{size >= 0x1p58} << 58));
  }
  if constexpr (mode == Round::half_up) x *= 2;
  const i64 truncated = static_cast<i64>(x), below = truncated - (x < static_cast<double>(truncated));
  if constexpr (mode == Round::floor) return below;
  if constexpr (mode == Round::half_up) return (below + 1) >> 1;
  const double middle = static_cast<double>(below) + 0.5;
  return rounded<mode, i64>(4 * below + (static_cast<double>(below) < x) + (middle <= x) + (middle < x), 4) >> 2;
}

// How many of the ascending edges are at most x. No branch depends on x, since none could be predicted.
template <int count, class T>
inline i32 rank(const T* edges, T x) {
  if constexpr (count == 1) {
    return !(x < edges[0]);
  } else {
    const i32 passed = -i32{!(x < edges[count / 2 - 1])} & count / 2;
    return passed + rank<count - count / 2>(edges + passed, x);
  }
}

template <class Sum, int count, class X, class W>
inline Sum dot(const X* x, const W* weights) {
  Sum sum = 0;
  if constexpr (count < 8) {
    GATEFIT_UNROLL for (int i = 0; i < count; ++i) sum = sum + Sum(x[i]) * Sum(weights[i]);
  } else {
    for (int i = 0; i < count; ++i) sum = sum + Sum(x[i]) * Sum(weights[i]);
  }
  return sum;
}

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <class Index>
void check_index(Index index, std::size_t rows) {
  const double row = checked(static_cast<double>(index));
  require(0 <= row && row < static_cast<double>(rows) && row == std::floor(row), "gatefit: an index names no row");
}

}  // namespace gatefit::support_1
#endif
