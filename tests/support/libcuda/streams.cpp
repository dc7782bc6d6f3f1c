// Streams, events and graph capture. Each stream has a thread, which does its work late.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "driver.hpp"

using Clock = std::chrono::steady_clock;

// The first `position` pieces of work of a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  std::uint64_t position;
};

struct Work {
  std::vector<Mark> after;
  std::function<void()> run;
  Clock::duration delay{};
  Clock::time_point queued = Clock::now();
};

enum CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };

struct Capture {
  CaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
};

struct Stream {
  enum Kind { legacy, blocking, non_blocking } kind;
  Gpu* gpu;
  std::deque<Work> queue{};
  // Work up to `awaited` has no delay, since a thread is waiting for it.
  std::uint64_t completed = 0, awaited = 0;
  std::condition_variable_any wake{};
  bool destroyed = false;
  std::shared_ptr<Capture> capture{};
};

namespace {

struct Event {
  Gpu* gpu;
  std::vector<Mark> marks{};
  // Set if it was last recorded during a capture.
  std::shared_ptr<Capture> capture{};
};
using EventHandle = std::uintptr_t;

// A destroyed stream stays here until its work is done.
auto& streams = *new std::map<StreamHandle, std::shared_ptr<Stream>>;
auto& legacy_streams = *new std::map<Gpu*, StreamHandle>;
auto& events = *new std::map<EventHandle, Event>;
auto& progress = *new std::condition_variable_any;
std::uintptr_t last_handle = 0x1000;
thread_local std::map<Gpu*, StreamHandle> per_thread_streams;
thread_local CaptureMode thread_mode = kGlobal;

Mark end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->completed + stream->queue.size()};
}

bool reached(const std::vector<Mark>& marks) {
  return std::ranges::all_of(marks,
                             [](const Mark& at) { return at.stream->completed >= at.position; });
}

void hurry(const std::vector<Mark>& marks) {
  for (const auto& [stream, position] : marks) {
    stream->awaited = std::max(stream->awaited, stream->completed);
    while (stream->awaited < position) {
      hurry(stream->queue[stream->awaited++ - stream->completed].after);
    }
    stream->wake.notify_one();
  }
}

void wait_for(const std::vector<Mark> marks) {
  hurry(marks);
  progress.wait(driver.mutex, [&] { return reached(marks); });
  require(!driver.failed, ILLEGAL_ADDRESS);
}

void serve(StreamHandle handle, const std::shared_ptr<Stream>& stream) {
  std::unique_lock lock(driver.mutex);
  while (true) {
    stream->wake.wait(lock, [&] { return stream->destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) break;
    const Work& work = stream->queue.front();
    progress.wait(lock, [&] { return reached(work.after); });
    stream->wake.wait_until(lock, work.queued + work.delay,
                            [&] { return stream->awaited > stream->completed; });
    if (work.run && !driver.failed) {
      lock.unlock();
      work.run();
      lock.lock();
    }
    stream->queue.pop_front();
    ++stream->completed;
    progress.notify_all();
  }
  streams.erase(handle);
}

StreamHandle create_stream(Stream::Kind kind) {
  const StreamHandle handle = ++last_handle;
  streams[handle].reset(new Stream{kind, &current_gpu()});
  std::thread(serve, handle, streams[handle]).detach();
  return handle;
}

std::shared_ptr<Stream> find_stream(StreamHandle handle) {
  if (handle <= kPerThreadStream) {
    const bool legacy = handle != kPerThreadStream;
    StreamHandle& implicit = (legacy ? legacy_streams : per_thread_streams)[&current_gpu()];
    if (!implicit) implicit = create_stream(legacy ? Stream::legacy : Stream::blocking);
    handle = implicit;
  }
  require(streams.contains(handle) && !streams[handle]->destroyed, INVALID_HANDLE);
  return streams[handle];
}

Event& find_event(EventHandle handle) {
  require(events.contains(handle), INVALID_HANDLE);
  return events[handle];
}

void refuse_if(const std::shared_ptr<Capture>& capture, Result error) {
  if (!capture) return;
  capture->invalidated = true;
  throw error;
}

// The legacy stream and the blocking streams of its context wait for each other.
bool are_joined(const Stream& one, const Stream& other) {
  return one.gpu == other.gpu && std::min(one.kind, other.kind) == Stream::legacy &&
         std::max(one.kind, other.kind) == Stream::blocking;
}

std::vector<Mark> implicit_marks(const Stream& stream) {
  std::vector<Mark> marks;
  for (const auto& [handle, other] : streams) {
    if (!are_joined(stream, *other)) continue;
    refuse_if(other->capture, STREAM_CAPTURE_IMPLICIT);
    if (!other->queue.empty()) marks.push_back(end_of(other));
  }
  return marks;
}

// What a query of the stream, or a wait for it, covers.
std::vector<Mark> marks_of_stream(StreamHandle handle) {
  const auto stream = find_stream(handle);
  refuse_if(stream->capture, STREAM_CAPTURE_UNSUPPORTED);
  auto marks = stream->kind == Stream::legacy ? implicit_marks(*stream) : std::vector<Mark>{};
  marks.push_back(end_of(stream));
  return marks;
}

std::vector<Mark> marks_of_event(EventHandle handle) {
  const Event& event = find_event(handle);
  refuse_if(event.capture, CAPTURED_EVENT);
  return event.marks;
}

// Captured work is dropped, since no graph is ever launched.
void submit(Stream& stream, Work work) {
  if (stream.capture) return require(!stream.capture->invalidated, STREAM_CAPTURE_INVALIDATED);
  std::ranges::copy(implicit_marks(stream), std::back_inserter(work.after));
  stream.queue.push_back(std::move(work));
  stream.wake.notify_one();
}

}  // namespace

void enqueue(StreamHandle stream, std::function<void()> work) {
  const std::chrono::microseconds delay(driver.settings["delay_us"]);
  submit(*find_stream(stream), {{}, std::move(work), delay});
}

void synchronize(StreamHandle stream) { wait_for(marks_of_stream(stream)); }

void synchronize_all() {
  std::vector<Mark> marks;
  for (const auto& [handle, stream] : streams) marks.push_back(end_of(stream));
  wait_for(marks);
}

void refuse_during_capture() {
  if (thread_mode == kRelaxed) return;
  for (const auto& [handle, stream] : streams) {
    const auto& capture = stream->capture;
    if (!capture) continue;
    const bool ours = capture->thread == std::this_thread::get_id();
    if (ours ? capture->mode != kRelaxed : capture->mode == kGlobal && thread_mode == kGlobal) {
      refuse_if(capture, STREAM_CAPTURE_UNSUPPORTED);
    }
  }
}

EXPORT Result cuStreamCreate(StreamHandle* stream, unsigned flags) {
  return call(Needs::context, [&] {
    require(flags <= 1);
    *stream = create_stream(flags ? Stream::non_blocking : Stream::blocking);
    count("streams");
  });
}

EXPORT Result cuStreamCreateWithPriority(StreamHandle* stream, unsigned flags, int /*priority*/) {
  return cuStreamCreate(stream, flags);
}

EXPORT Result cuStreamDestroy_v2(StreamHandle handle) {
  return call(Needs::context, [&] {
    require(handle > kPerThreadStream, INVALID_HANDLE);
    const auto stream = find_stream(handle);
    stream->destroyed = true;
    stream->wake.notify_one();
    count("streams", -1);
  });
}

EXPORT Result cuStreamQuery(StreamHandle stream) {
  return call(Needs::safe, [&] { require(reached(marks_of_stream(stream)), NOT_READY); });
}

EXPORT Result cuStreamSynchronize(StreamHandle stream) {
  return call(Needs::safe, [&] { synchronize(stream); });
}

// No mode allows it during a capture, since it would wait for that stream too.
EXPORT Result cuCtxSynchronize() {
  return call(Needs::context, [] {
    for (const auto& [handle, stream] : streams) {
      if (stream->gpu == &current_gpu()) refuse_if(stream->capture, STREAM_CAPTURE_UNSUPPORTED);
    }
    synchronize_all();
  });
}

EXPORT Result cuStreamWaitEvent(StreamHandle stream, EventHandle event, unsigned flags) {
  return call(Needs::context, [&] {
    require(flags == 0);
    submit(*find_stream(stream), {marks_of_event(event), nullptr});
  });
}

EXPORT Result cuLaunchHostFunc(StreamHandle stream, void (*function)(void*), void* argument) {
  return call(Needs::context, [&] { enqueue(stream, [=] { function(argument); }); });
}

EXPORT Result cuEventCreate(EventHandle* event, unsigned flags) {
  return call(Needs::context, [&] {
    require(flags < 8);
    *event = ++last_handle;
    events[*event] = {&current_gpu()};
    count("events");
  });
}

EXPORT Result cuEventDestroy_v2(EventHandle event) {
  return call(Needs::context, [&] {
    require(events.erase(event), INVALID_HANDLE);
    count("events", -1);
  });
}

EXPORT Result cuEventRecord(EventHandle event_handle, StreamHandle stream_handle) {
  return call(Needs::context, [&] {
    Event& event = find_event(event_handle);
    const auto stream = find_stream(stream_handle);
    require(event.gpu == stream->gpu, INVALID_HANDLE);
    submit(*stream, {});
    event.marks = {end_of(stream)};
    event.capture = stream->capture;
  });
}

EXPORT Result cuEventQuery(EventHandle event) {
  return call(Needs::health, [&] {
    refuse_during_capture();
    require(reached(marks_of_event(event)), NOT_READY);
  });
}

EXPORT Result cuEventSynchronize(EventHandle event) {
  return call(Needs::safe, [&] { wait_for(marks_of_event(event)); });
}

EXPORT Result cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  return call(Needs::init, [&] {
    require(*mode >= kGlobal && *mode <= kRelaxed);
    std::swap(*mode, thread_mode);
  });
}

EXPORT Result cuStreamBeginCapture_v2(StreamHandle handle, CaptureMode mode) {
  return call(Needs::context, [&] {
    const auto stream = find_stream(handle);
    require(stream->kind != Stream::legacy, STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->capture, ILLEGAL_STATE);
    stream->capture = std::make_shared<Capture>(Capture{mode});
  });
}

EXPORT Result cuStreamEndCapture(StreamHandle handle, std::uintptr_t* graph) {
  return call(Needs::context, [&] {
    *graph = 0;
    const auto capture = std::exchange(find_stream(handle)->capture, nullptr);
    require(capture != nullptr, ILLEGAL_STATE);
    require(capture->mode == kRelaxed || capture->thread == std::this_thread::get_id(),
            STREAM_CAPTURE_WRONG_THREAD);
    require(!capture->invalidated, STREAM_CAPTURE_INVALIDATED);
    *graph = ++last_handle;
  });
}

EXPORT Result cuGraphDestroy(std::uintptr_t graph) {
  return call(Needs::health, [&] { require(graph != 0); });
}

EXPORT Result cuStreamIsCapturing(StreamHandle handle, int* status) {
  return call(Needs::health, [&] {
    const auto stream = find_stream(handle);
    for (const auto& [other_handle, other] : streams) {
      require(!(other->capture && are_joined(*stream, *other)), STREAM_CAPTURE_IMPLICIT);
    }
    *status = !stream->capture ? 0 : stream->capture->invalidated ? 2 : 1;
  });
}
