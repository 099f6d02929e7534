#ifndef PYKLS_LOGARITHM_H
#define PYKLS_LOGARITHM_H

#include <math.h>

#define PYKLS_LN_2 0.6931471805599453

// The natural logarithm of a positive number. Unlike libm's, it gives the same bits everywhere.
static inline double pykls_log(double x) {
    int exponent;
    double mantissa = frexp(x, &exponent);
    if (mantissa < 0.7071067811865476) {
        mantissa *= 2;
        exponent--;
    }
    // log m = 2 atanh(s). Since |s| < 0.172, eleven terms exhaust a double.
    const double s = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int odd = 21; odd >= 1; odd -= 2) {
        series = series * (s * s) + 1.0 / odd;
    }
    return 2 * s * series + exponent * PYKLS_LN_2;
}

#endif
