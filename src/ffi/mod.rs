//! The boundary between C++ and the core. Only the preload shim, which must not link to anything,
//! has a way in of its own: [`preload`].
//!
//! A failure crosses as `rust::Error`, which carries only text: `last_failure` gives its kind. A
//! panic crosses as a failure, or not at all where the function cannot fail. A device is an index,
//! with -1 for the CPU.
#![allow(clippy::unnecessary_box_returns, reason = "cxx passes opaque types in boxes")]

mod access;
mod blocks;
mod boundary;
mod checkpoints;
mod inspection;
mod ipc;
mod offload;
mod preload;
mod regions;
mod residency;
mod switching;
mod tags;

#[allow(clippy::wildcard_imports, reason = "the bridge below names every one")]
use self::{
    access::*, blocks::*, boundary::*, checkpoints::*, inspection::*, ipc::*, offload::*,
    regions::*, residency::*, switching::*, tags::*,
};
use crate::process::completions::take as take_completions;
use crate::runtime::core::Route;

#[cxx::bridge(namespace = "tms::core")]
mod bridge {
    enum Failure {
        Other,
        InvalidArgument,
        OutOfMemory,
        Leased,
        Timeout,
    }

    enum Backup {
        None,
        Host,
        Disk,
        Mapped,
        Auto,
    }

    enum Retain {
        No,
        Yes,
        Auto,
    }

    #[derive(Clone, Copy)]
    struct Policy {
        backup: Backup,
        retain: Retain,
    }

    /// As in [`crate::Closed`].
    struct Closed {
        ranges: Vec<Span>,
        spans: Vec<Span>,
    }

    /// Where the contents of some addresses are, as in [`crate::Contents`].
    enum Contents {
        Resident,
        Mapped,
        Stored,
        Discarded,
    }

    struct Copy {
        from: usize,
        to: usize,
        len: usize,
    }

    /// The devices of a region: `index`, or every CUDA device.
    #[derive(Clone, Copy)]
    struct Devices {
        index: i16,
        every_cuda: bool,
    }

    /// What the `TMS_INIT_` variables ask for.
    struct Launch {
        captures_all: bool,
        policy: Policy,
    }

    /// The largest value stands for no limit.
    #[derive(Clone, Copy)]
    struct Terms {
        budget: usize,
        devices: Devices,
        idle_seconds: f64,
        host_budget: usize,
        is_partial: bool,
    }

    /// As in [`crate::Switch`]. The amount counts only if `is_partial`.
    struct Switch<'a> {
        pause: &'a [&'a str],
        pauses_all: bool,
        resume: &'a [&'a str],
        resumes_all: bool,
        is_partial: bool,
        amount: usize,
        discarded: &'a [Span],
    }

    /// Where new paused blocks go.
    struct Destination<'a> {
        tag: &'a str,
        device: i16,
        stream: usize,
    }

    /// An entry of a checkpoint's metadata.
    struct Note {
        key: String,
        value: String,
    }

    /// A tensor of a checkpoint, with the format's name for its dtype. `start` is its block, if it has one.
    struct Stored {
        name: String,
        dtype: String,
        shape: Vec<usize>,
        start: usize,
        len: usize,
    }

    struct Source {
        start: usize,
        len: usize,
        device: i16,
        row: usize,
    }

    /// As in [`crate::codec::Picks`].
    enum Picks {
        First,
        Int32,
        Int64,
        Offsets,
    }

    /// As in [`crate::codec::Selection`], with the number of its weight. No rows stand for no selection.
    struct Selection {
        weight: usize,
        start: u64,
        stride: u64,
        len: u64,
        indices: u64,
        count: u64,
        rows: u32,
        picks: Picks,
    }

    /// As in [`crate::OffloadTerms`].
    struct OffloadTerms {
        /// It is negative for none, here and in the offload's calls.
        budget: i64,
        device: i16,
        backup: Backup,
        companions: Vec<usize>,
    }

    /// One entry of a set of statistics, under its public name.
    struct Figure {
        name: String,
        value: i64,
    }

    #[derive(Clone, Copy)]
    struct Span {
        start: usize,
        len: usize,
    }

    struct Export {
        ticket: Vec<u8>,
        offset: usize,
    }

    struct Report {
        bytes: usize,
        copied: usize,
        seconds: f64,
    }

    struct Replay {
        events: usize,
        seconds: f64,
        stats: Vec<Figure>,
    }

    struct LogEntry {
        /// As in Python's `logging`.
        level: u8,
        is_misuse: bool,
        time: f64,
        message: String,
    }

    /// `len` is 0 if there was no block.
    struct Freed {
        is_in_segment: bool,
        device: i16,
        len: usize,
    }

    #[derive(Clone, Copy, Default)]
    struct Gauge {
        current: i64,
        peak: i64,
        added: i64,
        removed: i64,
    }

    /// Each for all blocks, small ones and large ones.
    struct Ledger {
        blocks: [Gauge; 3],
        allocated: [Gauge; 3],
        requested: [Gauge; 3],
        extents: [Gauge; 3],
        reserved: [Gauge; 3],
    }

    #[derive(Default)]
    struct Block {
        start: usize,
        len: usize,
        requested: usize,
    }

    struct Segment {
        start: usize,
        len: usize,
        stream: usize,
        is_small: bool,
        blocks: Vec<Block>,
    }

    unsafe extern "C++" {
        include!("tms/src/ffi/host.h");

        type Host;
        fn reclaim(self: &Host, device: i16);
        fn settle(self: &Host);
        fn is_filling_a_pool(self: &Host) -> bool;
        fn refresh_regions(self: &Host);

        type Listener;
        fn rescue(self: &Listener, tag: &CxxString, device: i16, len: usize) -> bool;
        fn reseal(self: &Listener, tag: &CxxString);
        fn expect_arrivals(self: &Listener);
    }

    extern "Rust" {
        fn last_failure() -> Failure;
        fn set_host(host: &'static Host);
        fn set_listener(listener: &'static Listener);
    }

    extern "Rust" {
        type Hold;

        fn closed(tag: &str) -> Closed;
        /// Empty if there is none.
        fn paused_tag_of(start: usize, len: usize) -> String;
        fn is_any_arriving() -> bool;
        /// It makes `tags` known.
        fn hold_tags(tags: &[&str], addresses: &[usize]) -> Result<Box<Hold>>;
        /// As [`crate::Core::hold_for_copy`].
        fn hold_for_copy(sources: &[usize], targets: &[usize]) -> Result<Box<Hold>>;
        /// The held tags of the swap that it has not waited for.
        fn switching_tags(self: &Hold) -> Vec<String>;
        /// As `wait_for_span`, for that swap.
        fn wait_for(self: &Hold, span: Span, device: i16, stream: usize) -> Result<()>;
    }

    extern "Rust" {
        type Route;

        fn parse_backup(name: &str) -> Result<Backup>;
        fn route(tag: &str, policy: Policy) -> Result<Box<Route>>;
        fn side_route(tag: &str, policy: Policy) -> Result<Box<Route>>;
        fn backup_at(address: usize) -> Policy;
        /// As [`crate::Core::policy_for`]. The backup counts only if `has_backup`, and an address may be 0.
        fn policy_for(tag: &str, address: usize, has_backup: bool, asked: Policy) -> Policy;
        fn probe(device: i16) -> Result<()>;
        /// Returns the region's id.
        fn enter_region(route: &Route, devices: Devices) -> u64;
        fn enter_outside() -> u64;
        fn close_region(id: u64);
        fn join_region(id: u64);
        fn current_regions() -> Vec<u64>;
        fn set_region_suspended(id: u64, is_suspended: bool);
        fn is_region_open(id: u64) -> bool;
        fn exit_region() -> Result<()>;
        fn capture_all(route: &Route, devices: Devices);
        fn stop_capture();
        /// Starts the core, which captures everything if it is asked to.
        fn launch() -> Result<Launch>;
        /// Logs a warning for each malformed variable that a pause would read.
        fn check_variables();
        fn are_any_regions_open() -> bool;
        fn is_routed(device: i16) -> bool;

        /// All zeros if this thread has no route for the device.
        fn allocate(device: i16, stream: usize, len: usize) -> Result<Block>;
        /// The untagged route if this thread has none for the device.
        fn current_route(device: i16) -> Box<Route>;
        fn untagged_route() -> Box<Route>;
        fn is_same_route(one: &Route, other: &Route) -> bool;
        fn has_backup(route: &Route) -> bool;
        fn tag_of_route(route: &Route) -> &str;
        fn ask_for_room(device: i16, wanted: usize) -> bool;
        /// For the framework's own allocator, which has run out this many times.
        fn should_retry(device: i16, len: usize, failures: usize) -> bool;
        fn allocate_on(route: &Route, device: i16, stream: usize, len: usize) -> Result<Block>;
        fn allocate_segment(route: &Route, device: i16, len: usize) -> Result<usize>;
        fn rounded(device: i16, len: usize) -> usize;
        fn is_claimed(address: usize) -> bool;
        fn is_in_segment(address: usize) -> bool;
        fn is_on_route(address: usize, route: &Route) -> bool;
        fn free(start: usize) -> Freed;
        fn free_segment(start: usize);
        fn record_stream(start: usize, device: i16, stream: usize) -> Result<()>;
        fn keep(start: usize, len: usize) -> Result<()>;
        fn trim(device: i16) -> Result<()>;
        fn trim_all() -> Result<()>;
        fn share(device: i16, peer: i16) -> Result<()>;
        fn begin_capture(device: i16) -> Result<()>;
        fn end_capture(device: i16);
        fn ledger(device: i16, reset_peaks: bool) -> Result<Ledger>;
        fn held_on(device: i16) -> usize;
        fn reset_history(device: i16) -> Result<()>;
        /// As [`crate::Ledger::split_limit`], with the largest value for no limit.
        fn split_limit(device: i16, allowed: usize, others: usize) -> Result<usize>;
        fn segments(device: i16) -> Result<Vec<Segment>>;
        unsafe fn pin(device: i16, start: usize, len: usize) -> Result<()>;
        fn is_pinned(address: usize) -> bool;
        fn unpin(start: usize, users: &[i16]) -> Result<()>;
    }

    extern "Rust" {
        type Pending;

        fn run_switch(request: &Switch) -> Result<Report>;
        fn start_switch(request: &Switch) -> Result<Box<Pending>>;
        fn wake(tags: &[&str]) -> Result<Box<Pending>>;
        fn needs_waking(tag: &str) -> bool;
        fn set_order(spans: &[Span]);
        /// Holds the stream until any resume that is under way has brought the span. With the CPU
        /// as the device, it holds the caller.
        fn wait_for_span(span: Span, device: i16, stream: usize) -> Result<()>;
        /// Waits for the end of any resume that is bringing the address back.
        fn wait_for_resume(address: usize) -> Result<()>;
        fn overwrite_async(tag: &str, copies: &[Copy], preloads: bool) -> Result<Box<Pending>>;
        fn cancel(self: &Pending) -> Result<()>;
        fn is_done(self: &Pending) -> Result<bool>;
        /// The bytes that have yet to arrive. It is the largest value unless all the switches are running.
        fn outstanding(self: &Pending) -> Result<usize>;
        fn wait(self: &Pending) -> Result<Report>;
        fn notify(self: &Pending, token: i64) -> Result<()>;
        /// Waits until some of the waits that were given a token are over, and returns their tokens.
        fn take_completions() -> Vec<i64>;
        fn hold(self: &Pending, device: i16, stream: usize) -> Result<()>;

        fn tags() -> Vec<String>;
        fn is_paused(tag: &str) -> Result<bool>;
        fn set_tag_limit(tag: &str, limit: usize) -> Result<()>;
        /// Empty if there is none.
        fn tag_of(address: usize) -> String;
        fn remove_tag(tag: &str) -> Result<()>;
        fn contents(start: usize, len: usize) -> Contents;
        unsafe fn read(copies: &[Copy], device: i16, stream: usize) -> Result<()>;
        fn finish_reads(device: i16) -> Result<()>;

        fn raise_guard();
        fn lower_guard();
        fn set_disk_directory(path: &[u8]);
        fn set_packing(name: &str) -> Result<()>;
        /// Turns whole blocks on, unless `TMS_WHOLE_BLOCKS` says otherwise.
        fn prefer_whole_blocks();
    }

    extern "Rust" {
        type View;

        fn view_backup(start: usize) -> Result<Box<View>>;
        /// It is 0 if the block has no backup that can be viewed.
        fn start(self: &View) -> usize;
    }

    extern "Rust" {
        type Import;
        type RemoteBlocks;

        fn export_block(address: usize) -> Result<Export>;
        fn is_ticket(handle: &[u8]) -> bool;
        fn import_block(device: i16, ticket: &[u8]) -> Result<Box<Import>>;
        fn start(self: &Import) -> usize;
        fn is_imported(address: usize) -> bool;
        /// `read` takes the blocks' starts as sources. Each ticket has its owner's device.
        fn open_remote_blocks(tickets: &[&str], devices: &[i16]) -> Result<Box<RemoteBlocks>>;
        fn starts(self: &RemoteBlocks) -> Result<Vec<usize>>;
        fn verify(self: &RemoteBlocks) -> Result<()>;
    }

    extern "Rust" {
        type Residency;
        type Lease;
        type PassLease;

        fn open_residency(terms: Terms) -> Result<Box<Residency>>;
        fn join_residency(terms: Terms, group: &str) -> Result<Box<Residency>>;
        fn describe_groups() -> Result<String>;
        fn evict_groups(name: &str) -> Result<String>;
        fn add(self: &Residency, tag: &str, may_discard: bool) -> Result<()>;
        fn remove(self: &Residency, tag: &str) -> Result<()>;
        /// `task` is 0 for a request that the calling thread will wait for.
        fn request(
            self: &Residency,
            tags: &[&str],
            task: u64,
            is_early: bool,
        ) -> Result<Box<Lease>>;
        fn prefetch(self: &Residency, tags: &[&str]) -> Result<()>;
        fn occupancy(self: &Residency) -> Result<Vec<Figure>>;
        fn close(self: &Residency);
        fn wait(self: &Lease, seconds: f64) -> Result<bool>;
        fn notify(self: &Lease, token: i64) -> Result<()>;
        fn obstacles(self: &Lease) -> Result<String>;
        fn release(self: &Lease);
        fn request_pass(tags: &[&str]) -> Result<Box<PassLease>>;
        fn wait(self: &PassLease, seconds: f64) -> Result<bool>;
    }

    extern "Rust" {
        type Conversion;
        type Writer;

        fn place_checkpoint(path: &[u8], to: &Destination) -> Result<Vec<Stored>>;
        /// A source that is in no file gets the address 0.
        unsafe fn place_mapped(sources: &[Span], to: &Destination) -> Result<Vec<usize>>;
        unsafe fn place_copies(sources: &[Span], to: &Destination) -> Result<Vec<usize>>;
        /// Maps a new file where disk backups go, which lasts until it is unmapped.
        fn map_scratch(len: usize) -> Result<usize>;
        fn require_all_shards(folder: &[u8]) -> Result<()>;
        fn begin_converting(source: &[u8], target: &[u8], packs: bool) -> Result<Box<Conversion>>;
        fn step(self: &mut Conversion) -> Result<bool>;
        fn begin_saving(
            path: &[u8],
            tensors: &[Stored],
            notes: &[Note],
            is_packed: bool,
        ) -> Result<Box<Writer>>;
        fn write(self: &mut Writer, data: &[u8]) -> Result<()>;
        fn finish_saving(writer: Box<Writer>) -> Result<()>;
    }

    extern "Rust" {
        type Offload;

        unsafe fn open_offload(
            tag: &str,
            sources: &[Source],
            terms: &OffloadTerms,
        ) -> Result<Box<Offload>>;
        fn home(self: &Offload, weight: usize) -> Result<usize>;
        unsafe fn acquire(
            self: &Offload,
            weights: &[usize],
            selection: &Selection,
            stream: usize,
        ) -> Result<Vec<usize>>;
        fn release(self: &Offload, count: usize, stream: usize) -> Result<()>;
        fn prepare_write(self: &Offload, weights: &[usize]) -> Result<()>;
        unsafe fn store(self: &Offload, weight: usize, address: usize) -> Result<()>;
        fn make_room(self: &Offload, largest: usize, companions: &[usize]) -> Result<()>;
        unsafe fn add(self: &Offload, sources: &[Source]) -> Result<Vec<usize>>;
        fn forget(self: &Offload, weight: usize);
        fn resize(self: &Offload, budget: i64) -> Result<()>;
        fn budget(self: &Offload) -> Result<i64>;
        fn unload(self: &Offload) -> Result<()>;
        fn stats(self: &Offload) -> Result<Vec<Figure>>;
    }

    extern "Rust" {
        fn stats(tag: &str) -> Result<Vec<Figure>>;
        fn overall_stats() -> Result<Vec<Figure>>;
        fn reset_peaks(tags: &[&str]) -> Result<()>;
        fn host_headroom() -> usize;
        fn take_log() -> Vec<LogEntry>;
        fn warn(message: &[u8]);
        fn warn_of_misuse(message: &str);
        fn start_trace(path: &[u8]) -> Result<()>;
        fn stop_trace() -> Result<()>;
        fn trace_timeline(path: &[u8], may_be_partial: bool) -> Result<String>;
        fn replay_trace(path: &[u8], may_be_partial: bool) -> Result<Replay>;
    }
}
