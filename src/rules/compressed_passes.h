// The maths of the compressed optimizers, as passes over elements (see rules/base/rule.h). A step
// of theirs has exchanges in its middle, so src/compress/ strings several passes together.
//
// Beyond what a rule may do, a pass may call e.set_gradient(): the gradient's memory is where
// messages go into the 1-bit allreduce, and where its result comes out.
#pragma once

#include <algorithm>
#include <variant>

#include "rules/base/steps.h"

namespace shardwise::passes {

// These state arrays follow Adam's two.
inline constexpr std::size_t kWorkerError = 2;
inline constexpr std::size_t kServerError = 3;
inline constexpr std::size_t kFreshSquare = 4;  ///< 1-bit LAMB
inline constexpr std::size_t kAgreed = 4;       ///< 0/1 Adam: the weights that all workers share
inline constexpr std::size_t kDrift = 5;        ///< 0/1 Adam: this worker's way from there
inline constexpr std::size_t kMask = 6;         ///< The user's; read only

/// Compressed steps keep the momentum within this many roots of the bias-corrected variance.
/// Adam's own never exceeds 7.3 of them with the default betas.
inline constexpr double kReach = 10;

/// Adam without bias correction, which all three are built on.
struct PlainAdam {
  Moments moments;
  Decay decay;
  float rate;
  float eps;
  /// The largest momentum, in roots of the variance as it is stored.
  float reach;
  bool has_mask;

  PlainAdam(const Settings& s, std::int64_t variance_updates, bool masked)
      : moments(s),
        decay(Decay::l2(s)),
        rate(s.single("lr")),
        eps(s.single("eps")),
        reach(static_cast<float>(
            kReach /
            std::sqrt(warmed_up(s["beta2"], {std::max<std::int64_t>(variance_updates, 1)})))),
        has_mask(masked) {}

  template <class Element>
  SHARDWISE_MATH auto denominator(const Element& e) const {
    return sqrt(e.state(Moments::kSquare)) + eps;
  }

  template <class Element>
  SHARDWISE_MATH auto adaptive(const Element& e) const {
    return e.state(Moments::kMean) / denominator(e);
  }

  template <class Element>
  SHARDWISE_MATH auto direction(const Element& e) const {
    return decay.add_to(adaptive(e), e.weight());
  }

  template <class Element>
  SHARDWISE_MATH void descend(Element& e, float factor = 1) const {
    e.set_weight(e.weight() - rate * factor * direction(e));
  }

  template <class Element, class Number>
  SHARDWISE_MATH Number masked(const Element& e, const Number& value) const {
    return has_mask ? value * e.state(kMask) : value;
  }

  /// One bit gives every element of a tensor the same size. Where the variance is zero, as in an
  /// unused embedding row, or tiny, as in a key's bias, that noise would be a huge step.
  template <class Element, class Number>
  SHARDWISE_MATH Number bounded(const Element& e, const Number& momentum) const {
    const auto limit = reach * sqrt(e.state(Moments::kSquare));
    return min(max(momentum, 0 - limit), limit);
  }

  template <class Element, class Number>
  SHARDWISE_MATH void set_momentum(Element& e, const Number& momentum) const {
    e.set_state(Moments::kMean, bounded(e, momentum));
  }

  /// The result is not zero where a gradient is lost because it came after the variance was frozen.
  template <class Element>
  SHARDWISE_MATH auto late_gradient(const Element& e) const {
    return masked(e, sign(e.gradient()) * (1 - sign(e.state(Moments::kSquare))));
  }
};

/// A whole step on the mean gradient.
struct ExactStep {
  PlainAdam adam;

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    adam.moments.advance(e, e.gradient());
    adam.descend(e);
  }
};

/// Puts this worker's momentum, or its gradient, in the message. Measures late gradients.
struct Outgoing {
  PlainAdam adam;
  Average blend;
  float factor = 1;

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    e.measure(adam.late_gradient(e), 0);
    e.set_gradient(factor * blend.blend(e.state(Moments::kMean), e.gradient()));
  }
};

/// Adds the worker's error to its message, and measures the sum.
struct AddError {
  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    const auto corrected = e.gradient() + e.state(kWorkerError);
    e.set_state(kWorkerError, corrected);
    e.measure(corrected, 0);
  }
};

/// Takes the workers' mean message as the momentum, or into it, and steps.
struct Incoming {
  PlainAdam adam;
  Average blend;

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    adam.set_momentum(e, blend.blend(e.state(Moments::kMean), adam.masked(e, e.gradient())));
    adam.descend(e);
  }
};

struct LambWarmUp {
  PlainAdam adam;

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    adam.moments.advance(e, e.gradient());
    e.measure(e.weight(), adam.direction(e));
  }
};

/// Starts the fresh variance, and measures the momentum.
struct LambFreeze {
  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    e.set_state(kFreshSquare, e.state(Moments::kSquare));
    e.measure(e.state(Moments::kMean), 0);
  }
};

/// Takes the new momentum, and keeps the fresh variance going on the gradient that it implies.
struct LambIncoming {
  PlainAdam adam;
  float factor = 1;

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    const Average& mean = adam.moments.mean;
    const auto momentum = adam.bounded(e, adam.masked(e, e.gradient() / factor));
    const auto implied = (momentum - mean.keep * e.state(Moments::kMean)) / mean.take;
    adam.moments.square.advance(e, kFreshSquare, implied * implied);
    e.set_state(Moments::kMean, momentum);
    e.measure(adam.adaptive(e), adam.direction(e));
  }

  /// Returns how far the frozen variance overstates the fresh one.
  template <class Element>
  SHARDWISE_MATH auto candidate(const Element& e) const {
    const auto ratio = adam.denominator(e) / (sqrt(e.state(kFreshSquare)) + adam.eps);
    return adam.masked(e, ratio * sign(e.state(Moments::kSquare)));
  }
};

struct LambDescend {
  PlainAdam adam;
  float coefficient = 1;

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    adam.descend(e, coefficient);
  }
};

/// A step of 0/1 Adam on this worker's own gradient.
struct LocalStep {
  PlainAdam adam;
  /// Otherwise the workers agree, and the weights are the point that they agree on.
  bool drifted = false;

  /// Measures late gradients, and edits of the weights that this step will overwrite.
  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    const auto weight = e.weight();
    const auto expected = drifted ? e.state(kAgreed) + e.state(kDrift) : weight;
    e.measure(adam.late_gradient(e), sign(weight - expected));
  }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    adam.set_momentum(e, adam.moments.mean.blend(e.state(Moments::kMean), e.gradient()));
    const auto drift = e.state(kDrift) - adam.rate * adam.adaptive(e);
    // Decay stays out of the drift, from where it would return through the momentum, tenfold.
    const auto agreed =
        (drifted ? e.state(kAgreed) : e.weight()) * (1 - adam.rate * adam.decay.added);
    e.set_state(kDrift, drift);
    e.set_state(kAgreed, agreed);
    e.set_weight(agreed + drift);
  }
};

struct OutgoingDrift {
  PlainAdam adam;

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    e.set_gradient(adam.denominator(e) * e.state(kDrift));
  }
};

/// Moves every worker to the mean of their drifts.
struct IncomingDrift {
  PlainAdam adam;
  float rate_sum = 1;

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    adam.set_momentum(e, adam.masked(e, e.gradient()) / -rate_sum);
    e.set_weight(e.state(kAgreed) - rate_sum * adam.adaptive(e));
    e.set_state(kDrift, 0);
  }
};

/// Puts a worker back where it had drifted to.
struct Resume {
  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    e.set_weight(e.state(kAgreed) + e.state(kDrift));
  }
};

}  // namespace shardwise::passes

namespace shardwise {

using AnyPass =
    std::variant<passes::ExactStep, passes::Outgoing, passes::AddError, passes::Incoming,
                 passes::LambWarmUp, passes::LambFreeze, passes::LambIncoming, passes::LambDescend,
                 passes::LocalStep, passes::OutgoingDrift, passes::IncomingDrift, passes::Resume>;

}  // namespace shardwise
