//! Blocks that a second core maps, as another process would, and blocks for `cudaMalloc`.

use tms::driver::{PAGE, Stream, Work};
use tms::{Bytes, Error, Import, Span};

use crate::rig::{BACKED, Block, CUDA, Contents, DISCARD, HOST, OnAnyCall, Rig};

fn receive(owner: &Rig, receiver: &Rig, block: &Block) -> (Import, Block) {
    let export = owner.ipc.export(block.start).unwrap();
    let import = receiver.ipc.import(CUDA, &export.ticket).unwrap();
    let view = Block { start: import.start() + export.offset, expected: block.expected.clone() };
    (import, view)
}

#[test]
fn a_pause_leaves_what_is_mapped_and_takes_it_later() {
    for policy in BACKED {
        let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
        let [mut shared, private] =
            [16, 18].map(|mib| owner.block("a", policy, Bytes::mib(mib), Contents::Bf16));
        let (import, mut view) = receive(&owner, &receiver, &shared);

        assert_eq!(owner.pause(&[]).unwrap().bytes, Bytes::mib(18));
        assert_eq!((owner.used(), owner.stats("a").paused), (Bytes::mib(16), Bytes::mib(18)));
        receiver.check([&view]);
        view.expected.reverse();
        receiver.write(&view);
        shared.expected.reverse();
        assert!(owner.read_backup(shared.span()).unwrap() == shared.expected);
        assert_eq!(owner.resume(&[]).unwrap().bytes, Bytes::mib(18));
        owner.check([&shared, &private]);

        owner.pause(&[]).unwrap();
        receiver.ipc.close(import);
        assert_eq!(owner.pause(&[]).unwrap().bytes, Bytes::mib(16));
        assert_eq!(owner.used(), Bytes::ZERO);
        assert_eq!(owner.resume(&[]).unwrap().bytes, Bytes::mib(34));
        owner.check([&shared, &private]);
        receiver.check_nothing_leaks();
        owner.check_nothing_leaks();
    }
}

#[test]
fn mapped_memory_is_neither_handed_over_nor_trimmed() {
    let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
    let other = owner.block("other", HOST, Bytes::mib(40), Contents::Noise);
    owner.pause(&[]).unwrap();
    let shared = owner.block("a", DISCARD, Bytes::mib(40), Contents::Noise);
    let (import, view) = receive(&owner, &receiver, &shared);
    owner.leave_room(Bytes::ZERO);
    assert_eq!(owner.swap(&["a"], &["other"]).unwrap_err().exhausted_device(), Some(CUDA));

    owner.free(shared.start);
    assert!(owner.allocate("third", DISCARD, Bytes::mib(40)).is_err());
    receiver.check([&view]);
    receiver.ipc.close(import);
    owner.resume(&["other"]).unwrap();
    owner.check([&other]);
}

#[test]
fn a_block_of_many_extents_arrives_whole() {
    let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
    owner.block("a", HOST, Bytes::mib(3), Contents::Constant);
    let block = owner.block("a", HOST, Bytes::mib(50) + Bytes(7), Contents::Noise);
    let export = owner.ipc.export(block.start + Bytes(1000)).unwrap();
    assert_eq!(export.offset, Bytes(1000));
    // A ticket outlasts the extents that were there when it was made.
    owner.pause(&[]).unwrap();
    owner.resume(&[]).unwrap();
    assert_eq!(owner.ipc.export(block.start).unwrap().ticket, export.ticket);
    let import = receiver.ipc.import(CUDA, &export.ticket).unwrap();
    assert!(receiver.probe.state().held.mappings > 3);
    receiver.check([&Block { start: import.start(), expected: block.expected }]);
}

#[test]
fn a_ticket_that_is_no_good_says_why() {
    let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
    let refusal = |ticket: &[u8]| receiver.ipc.import(CUDA, ticket).err().unwrap().to_string();
    let start = owner.allocate("a", DISCARD, PAGE).unwrap();
    let ticket = owner.ipc.export(start).unwrap().ticket;
    assert!(refusal(&ticket[..40]).contains("damaged"));
    owner.pause(&[]).unwrap();
    assert!(refusal(&ticket).contains("its tag is paused"));
    assert!(owner.ipc.export(start).is_err());
    owner.resume(&[]).unwrap();
    owner.free(start);
    assert_eq!(owner.allocate("a", DISCARD, PAGE).unwrap(), start);
    assert!(refusal(&ticket).contains("it has been freed"));
    drop(owner);
    assert!(
        ["cannot be reached", "has been freed"].iter().any(|name| refusal(&ticket).contains(name))
    );
}

#[test]
fn a_block_that_is_paused_on_its_way_comes_back_for_its_receiver() {
    let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
    let blocks = [(); 2].map(|()| owner.block("a", HOST, Bytes::mib(20), Contents::Bf16));
    let ticket = owner.ipc.export(blocks[0].start).unwrap().ticket;
    owner.pause(&[]).unwrap();
    let import = receiver.ipc.import(CUDA, &ticket).unwrap();
    receiver.check([&Block { start: import.start(), expected: blocks[0].expected.clone() }]);
    assert_eq!(owner.stats("a").resident, Bytes::mib(20));
    owner.resume(&[]).unwrap();
    owner.check(&blocks);
}

#[test]
fn an_import_that_fails_at_any_call_holds_nothing() {
    let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
    owner.allocate("a", DISCARD, Bytes::mib(3)).unwrap();
    let start = owner.allocate("a", DISCARD, Bytes::mib(20)).unwrap();
    let ticket = owner.ipc.export(start).unwrap().ticket;
    for failing in [&owner, &receiver] {
        let mut failures = 0;
        loop {
            let next = failing.probe.state().calls + failures;
            failing.probe.state().failing = next..next + 1;
            let import = receiver.ipc.import(CUDA, &ticket);
            failing.probe.state().failing = 0..0;
            let has_failed = import.map(|import| receiver.ipc.close(import)).is_err();
            owner.pause(&[]).unwrap();
            assert_eq!(owner.used(), Bytes::ZERO);
            owner.resume(&[]).unwrap();
            if !has_failed {
                break;
            }
            failures += 1;
        }
        assert!(failures >= 2);
    }
    receiver.check_nothing_leaks();
}

#[test]
fn an_import_that_is_closed_during_a_capture_goes_later() {
    let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
    let block = owner.block("a", HOST, PAGE, Contents::Noise);
    let (import, _) = receive(&owner, &receiver, &block);
    receiver.core.begin_capture(CUDA).unwrap();
    receiver.ipc.close(import);
    assert_eq!(owner.pause(&[]).unwrap().bytes, Bytes::ZERO);
    receiver.core.end_capture(CUDA);
    receiver.core.trim(CUDA).unwrap();
    assert_eq!(owner.pause(&[]).unwrap().bytes, PAGE);
}

#[test]
fn an_unordered_block_is_clear_of_queued_work() {
    let rig = Rig::new(CUDA);
    let (route, len) = (rig.route("a", DISCARD), Bytes::mib(32));
    let earlier = rig.allocate("a", DISCARD, len).unwrap();
    let fill = Work::Fill(Span::new(earlier, len), 1);
    // SAFETY: the block is ours until the stream has done this.
    unsafe { rig.probe.inner.submit(Stream::default(), fill) }.unwrap();
    rig.free(earlier);

    let start = tms::unordered::allocate(&rig.core, &route, CUDA, len).unwrap();
    assert_eq!(start, earlier);
    let stream = rig.probe.inner.create_stream().unwrap();
    rig.run(stream, Work::Fill(Span::new(start, len), 2));
    assert!(rig.read(Span::new(start, len)).iter().all(|&byte| byte == 2));

    tms::unordered::free(&rig.core, start).unwrap();
    assert_eq!(rig.used(), Bytes::ZERO);
    assert!(matches!(tms::unordered::free(&rig.core, start), Err(Error::InvalidArgument(_))));
}

#[test]
fn a_margin_binds_allocations_but_not_resumes() {
    let rig = Rig::new(CUDA);
    rig.leave_room(Bytes::mib(40));
    rig.core.set_margin(Bytes::mib(10));
    rig.allocate("a", DISCARD, Bytes::mib(30)).unwrap();
    assert!(rig.allocate("a", DISCARD, PAGE).is_err());
    rig.pause(&[]).unwrap();
    rig.leave_room(Bytes::mib(30));
    rig.resume(&[]).unwrap();
}

/// Torch holds its own lock while it allocates a pool's segment, which may trim. The host's
/// callbacks take that lock, so the server must not call them while it holds a lock that a trim takes.
#[test]
fn the_server_never_calls_the_host() {
    let (owner, receiver) = (Rig::new(CUDA), Rig::new(CUDA));
    let block = owner.block("a", HOST, PAGE, Contents::Noise);
    owner.core.set_host(OnAnyCall(|| panic!("the host was called")));
    let (_import, view) = receive(&owner, &receiver, &block);
    receiver.check([&view]);
}
