#include "comm/wait.h"

#include <algorithm>
#include <cstdio>
#include <span>

#include "util/text.h"

namespace shardwise {
namespace {

using namespace std::chrono_literals;

constexpr Wait::Duration kWarnAfter = 1min;
/// A signal that comes in a shorter wait is handled after the call, which then does no harm.
constexpr Wait::Duration kIdle = 1s;
constexpr std::size_t kMostNamed = 16;

thread_local const CurrentCall* outermost = nullptr;

std::string ranks_text(const std::vector<int>& ranks) {
  if (ranks.empty()) return "other ranks";
  const std::size_t named = std::min(ranks.size(), kMostNamed);
  return concat(listed("rank", std::span(ranks).first(named)),
                named < ranks.size() ? concat(" and ", ranks.size() - named, " more") : "");
}

}  // namespace

CurrentCall::CurrentCall(std::string_view call, std::string_view unit) : call_(call), unit_(unit) {
  if (outermost == nullptr) outermost = this;
}

CurrentCall::~CurrentCall() {
  if (outermost == this) outermost = nullptr;
}

std::string CurrentCall::name() {
  if (outermost == nullptr) return "";
  if (outermost->unit_.empty()) return std::string(outermost->call_);
  return concat("the ", outermost->call_, " of ", outermost->unit_);
}

void Wait::check(Duration waited, const Missing& missing) {
  const Duration timeout = policy_.timeout;
  if (const Duration quiet = std::min(kWarnAfter, timeout / 2); !has_warned_ && waited >= quiet) {
    has_warned_ = true;
    // The notice is written in one piece, since ranks share a terminal.
    const std::string notice = concat(
        "shardwise: rank ", rank_, " has waited ", quiet.count(), " s", in_where(), " for ",
        ranks_text(missing()), ", and gives up after ", timeout.count(), " s", and_others(), "\n");
    std::fputs(notice.c_str(), stderr);
  }
  if (waited > timeout) {
    fail(concat("the wait for ", ranks_text(missing()), " timed out after ", timeout.count(), " s",
                and_others()));
  }
  if (waited < last_idle_) last_idle_ = {};  // Something has moved since.
  if (policy_.on_idle && waited >= last_idle_ + kIdle) {
    last_idle_ = waited;
    policy_.on_idle();
  }
}

void Wait::fail(std::string_view cause) const {
  const std::string where = in_where();
  throw FailedWait(concat("rank ", rank_, " could not reach the other ranks", where,
                          where.empty() ? "" : ", which every rank must call", ": ", cause));
}

void Wait::fail_for_gone(const std::vector<int>& ranks) const {
  fail(concat(ranks_text(ranks), ranks.size() == 1 ? " is gone; it" : " are gone; they",
              " died, or closed the optimizer"));
}

std::string Wait::and_others() const {
  const std::string others = policy_.where_others_are ? policy_.where_others_are() : "";
  return others.empty() ? "" : ". " + others;
}

std::string Wait::in_where() const {
  const std::string where = policy_.where();
  return where.empty() ? "" : " in " + where;
}

}  // namespace shardwise
