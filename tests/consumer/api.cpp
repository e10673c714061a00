/// Uses the public header on the GPU if there is one, and on the CPU. A failed check throws.

#include <ATen/Context.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <c10/util/tempfile.h>
#include <tms/tms.h>

#include <algorithm>
#include <iostream>
#include <thread>

namespace {

template <typename Error, typename Call>
bool throws(const Call& call) {
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

void exercise(c10::Device device) {
  const std::string weights_tag = "weights " + device.str();
  const std::string other_tag = "other " + device.str();
  at::Tensor weights;
  {
    const tms::Region region(weights_tag, tms::Backup::Disk, tms::Retain::No, device);
    weights = at::rand({1024, 1024}, device);
  }
  const at::Tensor expected = weights.clone();
  const at::Tensor other = weights.clone();
  tms::adopt(other, other_tag, tms::Backup::Host, tms::Retain::Yes);
  const void* address = weights.data_ptr();
  TORCH_CHECK(tms::tag_of(weights) == weights_tag && !tms::tag_of(expected));

  TORCH_CHECK(tms::pause(weights_tag).bytes == 4 << 20);
  TORCH_CHECK(tms::is_paused(weights_tag) && tms::stats(weights_tag).resident_bytes == 0);
  TORCH_CHECK(tms::read_backup(weights).equal(expected.cpu()));
  TORCH_CHECK(throws<c10::Error>([&] { return weights.sum(); }));
  TORCH_CHECK(throws<c10::Error>([&] { return weights.data_ptr(); }));
  TORCH_CHECK(tms::swap(other_tag, {weights_tag}).bytes == 8 << 20);
  TORCH_CHECK(tms::resume_async({other_tag, weights_tag}).wait().bytes == 4 << 20);
  TORCH_CHECK(weights.data_ptr() == address && weights.equal(expected) && other.equal(expected));

  const std::string default_tag = "default " + device.str();
  const at::Tensor kept = [&] {
    const tms::Region region(default_tag, std::nullopt, std::nullopt, device);
    return expected.clone();
  }();
  tms::pause(default_tag);
  tms::resume_async(default_tag);
  TORCH_CHECK(kept.equal(expected));

  TORCH_CHECK(throws<c10::ValueError>([] { tms::pause("unknown"); }));
  TORCH_CHECK(throws<c10::ValueError>([] { tms::pause("\xff"); }));
  const tms::Region region(other_tag, tms::Backup::None, tms::Retain::No, device);
  TORCH_CHECK(throws<c10::OutOfMemoryError>([&] { return at::rand({1L << 50}, device); }));
  std::cout << device << " works\n";
}

void exercise_callbacks() {
  std::vector<at::Tensor> cache;
  std::int64_t observed = 0;
  const tms::Subscription observer = tms::observe([&](const tms::MemoryEvent& event) {
    observed += event.kind == tms::MemoryEvent::Kind::Allocate ? 1 : -1;
    const tms::Region own("observer", tms::Backup::None, tms::Retain::No, c10::kCPU);
    at::rand({1});
    throw std::runtime_error("unhelpful");
  });
  const tms::Subscription rescuer = tms::on_out_of_memory([&](const tms::Shortage& shortage) {
    cache.clear();
    return shortage.tag == "limited";
  });
  tms::set_limit("limited", 3 * 4096);
  const tms::Region region("limited", tms::Backup::None, tms::Retain::No, c10::kCPU);
  for (int round = 0; round < 4; ++round) {
    at::Tensor tensor = at::rand({1024});
    cache.push_back(std::move(tensor));
  }
  TORCH_CHECK(cache.size() == 1 && observed == 1, cache.size(), " and ", observed);
  TORCH_CHECK(tms::take_log().back().message == "a callback threw: unhelpful");
}

void exercise_residency(c10::Device device) {
  const std::string first = "first " + device.str();
  const std::string second = "second " + device.str();
  const at::Tensor expected = at::rand({1 << 20}, device);
  const std::array tensors{expected.clone(), expected.clone()};
  tms::adopt(tensors[0], first, tms::Backup::Host);
  tms::adopt(tensors[1], second, tms::Backup::Host);
  const tms::Residency residency(4 << 20, device);
  const tms::Lease lease = residency.use(first);
  TORCH_CHECK(throws<tms::LeasedError>([&] { tms::pause(first); }));
  TORCH_CHECK(throws<tms::TimeoutError>([&] { return residency.use(second, tms::Seconds(0.01)); }));
  TORCH_CHECK(throws<c10::OutOfMemoryError>([&] { return residency.use_all({first, second}); }));
  lease.release();
  for (int turn = 1; turn < 5; ++turn) {
    const tms::Lease next = residency.use(turn % 2 == 0 ? first : second);
    TORCH_CHECK(tensors.at(turn % 2).equal(expected) &&
                residency.stats().resident_bytes == 4 << 20);
  }
}

void exercise_hand_over(c10::Device device) {
  at::Tensor trained;
  {
    const tms::Region region("trainer", tms::Backup::Disk, tms::Retain::No, device);
    std::thread([&, regions = tms::current_regions()] {
      tms::join_regions(regions);
      trained = at::rand({512, 512}, device);
    }).join();
  }
  const at::Tensor expected = trained.to(at::kBFloat16);
  const at::Tensor copy = expected.neg();
  const tms::Coverage coverage = tms::coverage({{"trained", trained}, {"copy", copy}});
  TORCH_CHECK(coverage.tags.at(0).first == "trainer" && coverage.untagged.at(0).first == "copy");
  tms::pause("trainer");
  TORCH_CHECK(throws<c10::ValueError>([&] { tms::copy_state({{"a", trained}}, {{"b", copy}}); }));
  tms::copy_state({{"a", trained}}, {{"a", copy}});
  TORCH_CHECK(copy.equal(expected));
  TORCH_CHECK(throws<c10::Error>([] { tms::remove("trainer"); }));
  trained.reset();
  tms::remove("trainer");
  TORCH_CHECK(throws<c10::ValueError>([] { return tms::is_paused("trainer"); }));
}

void exercise_overlap(c10::Device device) {
  const std::string tag = "layers " + device.str();
  const at::Tensor expected = at::rand({4 << 20}, device);
  const std::vector layers{expected.clone(), expected.clone(), expected.clone()};
  tms::adopt(layers, tag, tms::Backup::Disk);
  tms::set_order({layers[2], layers[0], layers[1]});
  TORCH_CHECK(tms::pause_at_least(16 << 20, tag).bytes == 16 << 20);
  TORCH_CHECK(layers[2].equal(expected) && layers[0].equal(expected));
  const tms::Pending pending = tms::swap_async({}, tag);
  pending.wait_for(layers[1]);
  TORCH_CHECK(layers[1].equal(expected));
  tms::pause(tag);
  {
    const tms::Overlap overlap(tag);
    for (const at::Tensor& layer : layers) {
      TORCH_CHECK(layer.equal(expected));
    }
  }
  tms::wake(tag).wait();
  TORCH_CHECK(!tms::is_paused(tag));
}

void exercise_offload(c10::Device device) {
  const at::Tensor source = at::rand({1 << 20});
  std::vector<at::Tensor> weights(8);
  std::generate(weights.begin(), weights.end(), [&] { return source.clone(); });
  const tms::Offload offload = tms::offload(weights, 12 << 20, {std::nullopt, device});
  TORCH_CHECK(offload.stats().streamed_bytes > 0 && tms::tag_of(weights[0]) == offload.tag());
  for (const at::Tensor& weight : weights) {
    TORCH_CHECK(weight.device().type() == device.type() && weight.cpu().equal(source));
  }
  TORCH_CHECK(throws<c10::Error>([&] { return weights[0].const_data_ptr(); }));
  TORCH_CHECK(throws<c10::ValueError>([&] { offload.resize(1); }));
  offload.remove();
  TORCH_CHECK(weights[7].neg_().cpu().equal(-source));
}

void exercise_checkpoints(c10::Device device) {
  const c10::TempFile file = c10::make_tempfile();
  const at::Tensor source = at::randn({300, 500});
  tms::save({{"weight", source.t()}}, file.name, tms::Packed::Yes);
  const std::string tag = "loaded " + device.str();
  const tms::NamedTensors loaded = tms::load(file.name, tag, {device, /*paused=*/true});
  TORCH_CHECK(tms::is_paused(tag) && loaded.at(0).first == "weight");
  tms::resume(tag);
  TORCH_CHECK(loaded.at(0).second.cpu().equal(source.t()) && tms::pause(tag).bytes_copied == 0);
}

}  // namespace

int main() try {
  exercise(c10::kCPU);
  exercise_residency(c10::kCPU);
  exercise_hand_over(c10::kCPU);
  exercise_overlap(c10::kCPU);
  exercise_offload(c10::kCPU);
  exercise_checkpoints(c10::kCPU);
  if (at::hasCUDA()) {
    exercise(c10::kCUDA);
    exercise_residency(c10::kCUDA);
    exercise_hand_over(c10::kCUDA);
    exercise_overlap(c10::kCUDA);
    exercise_offload(c10::kCUDA);
    exercise_checkpoints(c10::kCUDA);
    const at::Tensor host = at::rand({1024});
    const tms::Pin pin = tms::pin(host);
    TORCH_CHECK(host.is_pinned());
  } else {
    TORCH_CHECK(throws<c10::Error>([] { return tms::pin(at::rand({1})); }));
  }
  exercise_callbacks();
  tms::pause();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
