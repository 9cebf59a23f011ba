// Exponentials and activation functions. Each passes NaN on.
#pragma once

#include "vectors.h"

namespace bitfold {
namespace {

constexpr float kLog2E = 1.44269504f;

template <int kTerms>
BITFOLD_INLINE F32 Polynomial(F32 x, const float (&highest_first)[kTerms]) {
  F32 sum = Splat(highest_first[0]);
  BITFOLD_UNROLL
  for (int i = 1; i < kTerms; ++i) sum = sum * x + highest_first[i];
  return sum;
}

BITFOLD_INLINE F32 Abs(F32 x) { return F32(I32(x) & 0x7fffffff); }
BITFOLD_INLINE F32 Clamp(F32 x, float low, float high) {
  return Min(Splat(high), Max(Splat(low), x));
}

// 2**x for x <= 127, to about 2e-7 of itself.
BITFOLD_INLINE F32 Exp2(F32 x) {
  constexpr float kMinimax[] = {0.00132647456f, 0.00967152122f, 0.0555073378f,
                                0.24022242f,    0.693146978f,   1};
#if defined(__AVX512F__)
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return _mm512_scalef_ps(Polynomial(_mm512_reduce_ps(x, kNearest), kMinimax),
                          _mm512_roundscale_ps(x, kNearest));
#else
  const I32 whole = RoundToInt(x);
  const F32 power = Polynomial(x - ToFloat(whole), kMinimax) * F32((U32(whole) + 127) << 23);
  return x < -126.0f ? F32{} : power;
#endif
}

BITFOLD_INLINE F32 Exp(F32 x) { return Exp2(x * kLog2E); }

// exp(x) for x <= 0, to about 1e-4 of itself. It is 0 from -88 down.
BITFOLD_INLINE F32 RoughExp(F32 x) {
  constexpr float kMinimax[] = {0.0550089f, 0.2422110f, 0.6932829f, 1};
  constexpr float kShift = 0x1.8p23f + 127;  // Leaves the biased exponent in the lowest bits.
  x = Max(Splat(-88.0f), x);
  const F32 shifted = x * kLog2E + kShift;
  return Polynomial(x * kLog2E - (shifted - kShift), kMinimax) * F32(U32(shifted) << 23);
}

// To about 5e-7 of itself. Near 0 the difference would cancel, so a Taylor series serves there.
BITFOLD_INLINE F32 Tanh(F32 x) {
  constexpr float kTaylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
  const F32 e = Exp2(Abs(x) * (-2 * kLog2E));
  const F32 far = F32(U32((1 - e) / (1 + e)) | (U32(x) & 1u << 31));
  return Abs(x) < 0.25f ? x * Polynomial(x * x, kTaylor) : far;
}

// factor * sigmoid(-t * ln 2). The sigmoid comes first, so that it underflows where XLA's does.
BITFOLD_INLINE F32 TimesSigmoid(F32 factor, F32 t) {
  return factor * (1 / (t > 127.0f ? Splat(__builtin_inff()) : 1 + Exp2(t)));
}

// Phi(-size), to about 1e-7, from polynomials fitted to it. It is 0 from 8 on.
BITFOLD_INLINE F32 NormalTail(F32 size) {
#if defined(__AVX512F__)
  // A lookup takes one instruction here, and a short chain of them keeps the pipes full. Piece i is
  // a quartic in size / 0.375 - i, over -0.5...0.5.
  alignas(64) static constexpr float kPieces[5][16] = {
      {-9.1576e-5f, -3.2581e-4f, -4.5045e-4f, -3.3928e-4f, -1.2074e-4f, 5.3346e-5f, 1.2033e-4f,
       1.0676e-4f, 6.5845e-5f, 3.1495e-5f, 1.2191e-5f, 3.9016e-6f, 1.0457e-6f, 2.3660e-7f,
       4.5451e-8f, 0},
      {3.54620e-3f, 2.79309e-3f, 1.15825e-3f, -4.82475e-4f, -1.40937e-3f, -1.51325e-3f,
       -1.13219e-3f, -6.60996e-4f, -3.14175e-4f, -1.24145e-4f, -4.12755e-5f, -1.16351e-5f,
       -2.79511e-6f, -5.74345e-7f, -1.01221e-7f, 0},
      {-7.099763e-6f, 9.804517e-3f, 1.588000e-2f, 1.675965e-2f, 1.366012e-2f, 9.068639e-3f,
       5.021409e-3f, 2.348535e-3f, 9.348324e-4f, 3.182349e-4f, 9.295662e-5f, 2.335379e-5f,
       5.055166e-6f, 9.440326e-7f, 1.522495e-7f, 0},
      {-1.4960290e-1f, -1.3944469e-1f, -1.1292656e-1f, -7.9454504e-2f, -4.8569944e-2f,
       -2.5795329e-2f, -1.1902438e-2f, -4.7714296e-3f, -1.6617833e-3f, -5.0281530e-4f,
       -1.3217363e-4f, -3.0184003e-5f, -5.9882091e-6f, -1.0320405e-6f, -1.5451369e-7f, 0},
      {5.00000000e-1f, 3.53830248e-1f, 2.26627350e-1f, 1.30294517e-1f, 6.68072030e-2f,
       3.03963590e-2f, 1.22244712e-2f, 4.33244789e-3f, 1.34989817e-3f, 3.69078713e-4f,
       8.84174660e-5f, 1.85368226e-5f, 3.39770349e-6f, 5.44051034e-7f, 7.60516770e-8f, 0}};
  const F32 place = Min(size * (1 / 0.375f), Splat(15.0f)), rounded = place + 0x1p23f;
  const F32 offset = place - (rounded - 0x1p23f);
  F32 tail = LookUpFloats(kPieces[0], I32(rounded));  // It reads only the low bits.
  BITFOLD_UNROLL
  for (int i = 1; i < 5; ++i) tail = tail * offset + LookUpFloats(kPieces[i], I32(rounded));
  return tail;
#else
  constexpr float kLog2Tail[] = {3.15687616e-05f, -0.000755222173f, 0.00803194994f, -0.0533309514f,
                                 -0.458837463f,   -1.15117713f,     -0.999996087f};
  return size < 8.0f ? Exp2(Polynomial(size, kLog2Tail)) : F32{};
#endif
}

BITFOLD_INLINE F32 Gelu(F32 x) {
  const F32 tail = NormalTail(Abs(x));
  return x * (x < 0 ? tail : 1 - tail);
}

// Calls `f` with the activation as a function of a vector.
template <typename F>
BITFOLD_INLINE void WithActivation(const Activation& activation, F f) {
  constexpr float kGeluSlope = -2 * 0.797884561f * kLog2E;
  const float a = activation.a, b = activation.b;
  switch (activation.kind) {
    case Activation::kClamp:
      return f([a, b](F32 x) { return Clamp(x, a, b); });
    case Activation::kLeakyRelu:
      return f([a](F32 x) { return x < 0 ? x * a : x; });
    case Activation::kSigmoid:
      return f([](F32 x) { return TimesSigmoid(Splat(1.0f), x * -kLog2E); });
    case Activation::kSwish:
      return f([slope = -a * kLog2E](F32 x) { return TimesSigmoid(x, x * slope); });
    case Activation::kHardSwish:
      return f([](F32 x) { return x * Clamp(x * (1.0f / 6) + 0.5f, 0, 1); });
    case Activation::kGelu:
      return f([](F32 x) { return Gelu(x); });
    case Activation::kTanhGelu:
      return f([](F32 x) {
        return TimesSigmoid(x, x * (kGeluSlope + kGeluSlope * 0.044715f * (x * x)));
      });
    default:
      return f([](F32 x) { return x; });
  }
}

}  // namespace
}  // namespace bitfold
