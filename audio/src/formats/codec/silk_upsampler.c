/* Brings Opus's speech layer up to 48 kHz, in place of libopus's function of the same name.
 *
 * The samples are the same, bit for bit. libopus spells out its eight products, which takes a
 * seventh of the time of decoding speech. With each phase's taps side by side, they are one
 * vector instruction.
 */

#include <string.h>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "SigProc_FIX.h"
#include "resampler_private.h"

enum { TAPS = RESAMPLER_ORDER_FIR_12, PHASES = 12, AT_ONCE = 4 };

typedef struct {
    opus_int16 taps[PHASES][TAPS];
} Filter;

/* libopus stores half of each phase, since the other half is the opposite phase's, reversed. */
static void unfold(Filter *filter) {
    for (int phase = 0; phase < PHASES; phase++) {
        for (int tap = 0; tap < TAPS / 2; tap++) {
            opus_int16 weight = silk_resampler_frac_FIR_12[phase][tap];
            filter->taps[phase][tap] = weight;
            filter->taps[PHASES - 1 - phase][TAPS - 1 - tap] = weight;
        }
    }
}

/* A position counts input samples, with 16 bits of fraction. */
static inline const opus_int16 *taps_at(const Filter *filter, opus_int32 position) {
    return filter->taps[((position & 0xFFFF) * PHASES) >> 16];
}

static opus_int16 sample_at(const Filter *filter, const opus_int16 *input, opus_int32 position) {
    const opus_int16 *taps = taps_at(filter, position);
    opus_int32 sum = 0;
    for (int tap = 0; tap < TAPS; tap++) {
        sum += input[(position >> 16) + tap] * taps[tap];
    }
    return (opus_int16)silk_SAT16(silk_RSHIFT_ROUND(sum, 15));
}

#if defined(__SSE2__)
/* Writes the samples at `position` and at the three steps after it. */
static inline void four_samples(const Filter *filter, const opus_int16 *input, opus_int32 position,
                                opus_int32 step, opus_int16 *out) {
    __m128i products[AT_ONCE];
    for (int index = 0; index < AT_ONCE; index++, position += step) {
        __m128i window = _mm_loadu_si128((const __m128i *)(input + (position >> 16)));
        __m128i taps = _mm_loadu_si128((const __m128i *)taps_at(filter, position));
        products[index] = _mm_madd_epi16(window, taps);
    }
    __m128i first = _mm_add_epi32(_mm_unpacklo_epi32(products[0], products[1]),
                                  _mm_unpackhi_epi32(products[0], products[1]));
    __m128i second = _mm_add_epi32(_mm_unpacklo_epi32(products[2], products[3]),
                                   _mm_unpackhi_epi32(products[2], products[3]));
    __m128i sums = _mm_add_epi32(_mm_unpacklo_epi64(first, second), _mm_unpackhi_epi64(first, second));
    __m128i rounded = _mm_srai_epi32(_mm_add_epi32(_mm_srai_epi32(sums, 14), _mm_set1_epi32(1)), 1);
    _mm_storel_epi64((__m128i *)out, _mm_packs_epi32(rounded, rounded));
}
#endif

void silk_resampler_private_IIR_FIR(void *opaque, opus_int16 out[], const opus_int16 in[],
                                    opus_int32 in_len) {
    silk_resampler_state_struct *state = opaque;
    const opus_int32 step = state->invRatio_Q16;
    /* The last samples of the block before, and then a block at twice its rate. */
    opus_int16 doubled[TAPS + 2 * RESAMPLER_MAX_BATCH_SIZE_IN];
    Filter filter;
    unfold(&filter);
    for (opus_int32 start = 0; start < in_len; start += state->batchSize) {
        const opus_int32 len = silk_min(in_len - start, state->batchSize);
        const opus_int32 end = (2 * len) << 16;
        memcpy(doubled, state->sFIR.i16, TAPS * sizeof *doubled);
        silk_resampler_private_up2_HQ(state->sIIR, doubled + TAPS, in + start, len);
        opus_int32 position = 0;
#if defined(__SSE2__)
        for (; position + (AT_ONCE - 1) * step < end; position += AT_ONCE * step, out += AT_ONCE) {
            four_samples(&filter, doubled, position, step, out);
        }
#endif
        for (; position < end; position += step) {
            *out++ = sample_at(&filter, doubled, position);
        }
        memcpy(state->sFIR.i16, doubled + 2 * len, TAPS * sizeof *doubled);
    }
}
