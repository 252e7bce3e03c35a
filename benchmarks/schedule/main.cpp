// Prints the recorded counts and the predicted times. `make bench-schedule` runs this.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <exception>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "schedule/counts.h"
#include "schedule/fsdp2.h"
#include "schedule/prediction.h"
#include "schedule/training.h"
#include "util/text.h"

namespace shardwise::schedule {
namespace {

using Row = std::vector<std::string>;

struct Settings {
  double tokens = static_cast<double>(Job{}.tokens);
  Rates rates;
};

struct Flag {
  std::string_view name;
  double* value;
  std::string_view meaning;
};

std::vector<Flag> flags_of(Settings& settings) {
  Rates& rates = settings.rates;
  return {{"--tokens", &settings.tokens, "tokens per rank and micro-batch"},
          {"--tflops", &rates.tflops, "TFLOP/s in the model's matrix products"},
          {"--memory", &rates.memory_gb_per_s, "GB/s of GPU memory traffic"},
          {"--link", &rates.link_gb_per_s, "GB/s from a GPU to the others of its node"},
          {"--network", &rates.network_gb_per_s, "GB/s from a node to other nodes"},
          {"--hop", &rates.hop_us, "microseconds per hop of a data collective"},
          {"--host-hop", &rates.host_hop_us, "microseconds per peer of a control exchange"},
          {"--host-network", &rates.host_gb_per_s, "GB/s for a control exchange"},
          {"--launch", &rates.launch_us, "microseconds of the host per launch"},
          {"--start", &rates.start_us, "microseconds of the host per collective"}};
}

void print_settings(std::ostream& out, Settings settings) {
  for (const Flag& flag : flags_of(settings)) {
    out << "  " << std::left << std::setw(15) << flag.name << std::right << std::setw(7)
        << *flag.value << ' ' << flag.meaning << '\n';
  }
}

Settings parse(const std::vector<std::string>& words) {
  constexpr double kLargest = 1e9;
  Settings settings;
  const std::vector<Flag> flags = flags_of(settings);
  for (std::size_t i = 0; i < words.size(); i += 2) {
    const auto flag = std::ranges::find(flags, words[i], &Flag::name);
    if (flag == flags.end()) throw std::invalid_argument("there is no option " + words[i]);
    const std::string text = i + 1 < words.size() ? words[i + 1] : "";
    char* end = nullptr;
    const double value = std::strtod(text.c_str(), &end);
    if (*end != '\0' || !(value > 0 && value <= kLargest)) {
      throw std::invalid_argument(words[i] + " needs a number above 0, and up to a billion");
    }
    *flag->value = value;
  }
  return settings;
}

/// The larger models start at rank counts where they fit into 80 GB.
std::vector<Job> jobs() {
  const Options stage2 = {.stage = 2};
  const Options overlapping = {.stage = 2, .overlap_step = true};
  const Options stage3 = {.stage = 3};
  const Options until_backward = {.stage = 3, .reshard_after = ReshardAfter::kBackward};
  const Options until_step = {.stage = 3, .reshard_after = ReshardAfter::kStep};
  std::vector<Job> all;
  for (const int ranks : {8, 512}) {
    all.push_back({kLlama7B, ranks, stage2});
    all.push_back({kLlama7B, ranks, overlapping});
    all.push_back({kLlama7B, ranks, overlapping, "lamb"});
    all.push_back({kLlama7B, ranks, stage3});
    all.push_back({kLlama7B, ranks, until_backward});
    all.push_back({kLlama7B, ranks, until_step, "adamw", 4});
  }
  all.push_back({kLlama7B, 1024, stage3});
  for (const Architecture& architecture : {kLlama70B, kMixtral}) {
    for (const int ranks : {64, 512, 1024}) all.push_back({architecture, ranks, stage3});
  }
  return all;
}

std::string setup_of(const Job& job) {
  std::string text = concat("stage ", job.options.stage);
  if (job.options.overlap_step) text += ", overlap_step";
  if (job.options.reshard_after == ReshardAfter::kBackward) text += ", reshard after backward";
  if (job.options.reshard_after == ReshardAfter::kStep) text += ", reshard after step";
  if (job.rule == "lamb") text += ", LAMB";
  if (job.micro_batches > 1) text += concat(", ", job.micro_batches, " micro-batches");
  return text;
}

std::string fixed(double value, int digits) {
  return concat(std::fixed, std::setprecision(digits), value);
}

std::string gigabytes(std::int64_t bytes) { return fixed(static_cast<double>(bytes) / 1e9, 1); }

Row counts_row(const Job& job, const Recording& recording) {
  const Counts counts = count_step(recording.trace);
  return {std::string(job.architecture.name),
          concat(job.ranks),
          setup_of(job),
          concat(counts.data_collectives),
          concat(counts.blocking_exchanges, " + ", counts.other_exchanges),
          concat(counts.device_waits),
          concat(counts.launches),
          gigabytes(counts.bytes_sent),
          fixed(100 * counts.overlapped_share(), 1) + "%",
          gigabytes(recording.peak_buffer_bytes),
          gigabytes(recording.peak_device_bytes)};
}

Row times_row(const Job& job, const Recording& recording, const Rates& rates) {
  const double ours = predict_seconds(recording.trace, rates);
  Row row = {std::string(job.architecture.name), concat(job.ranks), setup_of(job),
             fixed(1e3 * compute_seconds(recording.trace, rates), 0), fixed(1e3 * ours, 0)};
  for (const DType reduce_dtype : {DType::kFloat32, DType::kBFloat16}) {
    const double theirs = predict_seconds(model_fsdp2(job, reduce_dtype), rates);
    row.push_back(concat(fixed(1e3 * theirs, 0), " (", fixed(ours / theirs, 2), ")"));
  }
  return row;
}

/// The first row has the headings. The table is Markdown, so that it can go into the manual.
void print_table(std::string_view title, std::vector<Row> rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  Row& rule = *rows.emplace(rows.begin() + 1);
  for (const std::size_t width : widths) rule.emplace_back(width, '-');
  std::cout << '\n' << title << "\n\n" << std::left;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      std::cout << "| " << std::setw(static_cast<int>(widths[i])) << row[i] << ' ';
    }
    std::cout << "|\n";
  }
}

void run(const Settings& settings) {
  std::cout << "Nothing here runs on a GPU. The times are predictions, from these assumptions:\n";
  print_settings(std::cout, settings);
  std::vector<Row> counts = {{"Model", "Ranks", "Set-up", "Collectives", "Exchanges", "Waits",
                              "Launches", "GB sent", "Overlapped", "Buffers, GB", "Peak, GB"}};
  std::vector<Row> times = {
      {"Model", "Ranks", "Set-up", "Compute alone", "shardwise", "FSDP2, fp32", "FSDP2, bf16"}};
  for (Job& job : jobs()) {
    job.tokens = std::llround(std::ceil(settings.tokens));
    const Recording recording = record_training(job);
    counts.push_back(counts_row(job, recording));
    times.push_back(times_row(job, recording, settings.rates));
  }
  print_table("Recorded for one step of one rank. Control exchanges are blocking + others.",
              counts);
  print_table("Predicted ms per step. FSDP2 is by reduce_dtype, with (shardwise / FSDP2).", times);
}

}  // namespace
}  // namespace shardwise::schedule

int main(int count, char** words) {
  namespace schedule = shardwise::schedule;
  try {
    schedule::run(schedule::parse({words + 1, words + count}));
    return EXIT_SUCCESS;
  } catch (const std::invalid_argument& error) {
    std::cerr << error.what() << ". These are the options, with their defaults:\n";
    schedule::print_settings(std::cerr, {});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return EXIT_FAILURE;
}
