#include "protocol/hop_watch.h"

#include <utility>

namespace towline::protocol {
namespace {

// The next sample comes after so many times the age of the hop.
constexpr int kSampleBackoff = 4;
// A bypass starts from the first byte, and takes the sender's link from others. So it must be so much sooner.
constexpr double kWorthABypass = 2;

}  // namespace

HopWatch::Verdict HopWatch::review(Time now, std::uint64_t ready, std::uint64_t flow, bool may_sample) {
  const double seconds = std::max(Seconds(now - std::exchange(reviewed_, now)).count(), 1e-6);
  const auto moved = static_cast<double>(flow - std::min(flow, std::exchange(flow_, flow)));
  if (now - heard_ >= patience_) return Verdict::kSilent;
  const auto left = static_cast<double>(size_ - landed_);
  if (std::exchange(is_sampling_, false)) {
    const double direct = static_cast<double>(std::exchange(sampled_, 0)) / seconds;
    const double relayed = std::max(pace_, moved / seconds);
    return left * direct > kWorthABypass * static_cast<double>(size_) * relayed ? Verdict::kSlow
                                                                                : Verdict::kGoOn;
  }
  pace_ = pace_ == 0 ? moved / seconds : (pace_ + moved / seconds) / 2;
  const double within_patience = pace_ * Seconds(patience_).count();
  lags_ = now - began_ >= patience_ / 2 &&
          static_cast<double>(ready - std::min(ready, landed_)) > within_patience;
  if (!may_sample || now < next_sample_ || left <= 2 * within_patience || !(lags_ || doubts_upstream_))
    return Verdict::kGoOn;
  next_sample_ = now + kSampleBackoff * (now - began_);
  is_sampling_ = true;
  return Verdict::kSample;
}

}  // namespace towline::protocol
