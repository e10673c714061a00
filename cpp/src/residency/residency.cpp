#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "base/internals.h"
#include "inspection/inspection.h"
#include "regions/scopes.h"

namespace tms {
namespace {

double seconds(Seconds timeout) {
  TORCH_CHECK_VALUE(timeout.count() >= 0, "tms: a timeout must be 0 or more, not ",
                    timeout.count());
  return timeout.count();
}

std::size_t budget(std::int64_t bytes) {
  TORCH_CHECK_VALUE(bytes >= 0, "tms: a budget cannot be negative");
  return bytes;
}

core::Devices devices_of(const ResidencyOptions& options) {
  const core::Devices devices = covered(options.device);
  const bool needs_an_index = options.shared && devices.every_cuda;
  return needs_an_index ? covered(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice()) : devices;
}

Lease granted(Lease lease, Seconds timeout, const Tags& tags) {
  if (!lease.wait(timeout)) {
    throw TimeoutError(c10::str("tms: tag \"", c10::Join("\" and \"", tags.names()),
                                "\" was not resident within ", timeout.count(), " s; ",
                                Internals::obstacles(lease)));
  }
  return lease;
}

}  // namespace

bool Lease::wait(Seconds timeout) const {
  TORCH_CHECK(state_, "tms: this lease is empty");
  return checked([&] { return state_->lease->wait(seconds(timeout)); });
}

void Lease::release() const {
  if (state_) {
    state_->lease->release();
  }
}

Residency::Residency(std::int64_t budget_bytes, const ResidencyOptions& options) {
  const core::Terms terms{budget(budget_bytes), devices_of(options),
                          seconds(options.idle_timeout.value_or(Seconds::max())),
                          options.host_budget_bytes ? budget(*options.host_budget_bytes) : SIZE_MAX,
                          options.partial};
  state_ = std::make_shared<State>(State{checked([&] {
                                           return options.shared ? core::join_residency(
                                                                       terms, text(*options.shared))
                                                                 : core::open_residency(terms);
                                         }),
                                         options.shared.has_value()});
}

Lease Residency::use(std::string_view tag, Seconds timeout) const {
  seconds(timeout);
  Lease lease = request(tag);
  return lease.wait(Seconds(0)) ? lease : granted(lease, timeout, tag);
}

Lease Residency::use_all(const Tags& tags, Seconds timeout, Readiness readiness) const {
  seconds(timeout);
  return granted(request_all(tags, readiness), timeout, tags);
}

Lease Residency::request(std::string_view tag) const {
  const rust::Str name = text(tag);
  return Internals::request(*this, {&name, 1}, 0, Readiness::Resident);
}

Lease Residency::request_all(const Tags& tags, Readiness readiness) const {
  return Internals::request(*this, Names(tags.names()).slice(), 0, readiness);
}

void Residency::prefetch(std::string_view tag) const { prefetch_all(tag); }

void Residency::prefetch_all(const Tags& tags) const {
  checked([&] { state_->residency->prefetch(Names(tags.names()).slice()); });
}

void Residency::remove(std::string_view tag) const {
  checked([&] { state_->residency->remove(text(tag)); });
}

void Residency::add(std::string_view tag, MayDiscard may_discard) const {
  checked([&] { state_->residency->add(text(tag), may_discard == MayDiscard::Yes); });
}

ResidencyStats Residency::stats() const {
  return filled<ResidencyStats>(Internals::figures(*this),
                                {{"resident_bytes", &ResidencyStats::resident_bytes},
                                 {"leases", &ResidencyStats::leases},
                                 {"waiting", &ResidencyStats::waiting},
                                 {"hits", &ResidencyStats::hits},
                                 {"misses", &ResidencyStats::misses},
                                 {"resumes", &ResidencyStats::resumes},
                                 {"evictions", &ResidencyStats::evictions},
                                 {"spills", &ResidencyStats::spills}});
}

void Residency::close() const { state_->residency->close(); }

}  // namespace tms
