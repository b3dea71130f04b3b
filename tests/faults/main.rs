//! The seeded fault suite: readers and writers run while real processes are killed, frozen, flushed and cut off, and a
//! checker of the recorded history asserts the promises.
//!
//! `FAULT_SEED` chooses the faults, and `FAULT_SECONDS` how long each run lasts. With no length, each fault comes once.

#[path = "../support/mod.rs"]
mod support;

mod history;
mod rig;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use history::{History, Spell};
use rig::{BUSY, Fault, QUIET, Rig};
use support::*;

#[test]
fn the_promises_hold_on_one_server() {
    run(Rig::single());
}

#[test]
fn the_promises_hold_on_a_cluster() {
    run(Rig::cluster());
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

fn run(mut rig: Rig) {
    let (seed, seconds) = (setting("FAULT_SEED").unwrap_or(1), setting("FAULT_SECONDS").unwrap_or(0) as f64);
    let (application, is_done) = (rig.application(), AtomicBool::new(false));
    let mut history = History::default();
    std::thread::scope(|scope| {
        let (application, is_done) = (&application, &is_done);
        let readers = [1, 2].map(|reader| scope.spawn(move || application.read(seed + reader, is_done)));
        let writer = scope.spawn(move || application.write(seed, is_done));
        let spells = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| inflict(&mut rig, seed, seconds)));
        is_done.store(true, Relaxed);
        history.reads = readers.into_iter().flat_map(|reader| reader.join().unwrap()).collect();
        history.invalidations = writer.join().unwrap();
        history.spells = spells.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
    history.queries = rig.shop.db.tallies();
    println!(
        "seed {seed}: {} faults, {} reads, {} invalidations, {} queries",
        history.spells.len(),
        history.reads.len(),
        history.invalidations.len(),
        history.queries.len()
    );
    assert!(history.reads.len() > 1000 && history.invalidations.len() > 100);
    let violations = history.violations();
    assert!(
        violations.is_empty(),
        "seed {seed}: {} violations, such as\n{}",
        violations.len(),
        violations[..violations.len().min(15)].join("\n")
    );
}

fn inflict(rig: &mut Rig, seed: u64, seconds: f64) -> Vec<Spell> {
    let (mut rng, started, mut spells, mut footprints) =
        (fastrand::Rng::with_seed(seed), now(), Vec::new(), Vec::new());
    loop {
        // One process sees out the last two thirds of a long run, so that a leak would show.
        let spares_daemon = seconds > 0.0 && now() - started > seconds / 3.0;
        let mut faults: Vec<Fault> =
            rig.faults().into_iter().filter(|fault| !(spares_daemon && fault.kills_daemon())).collect();
        rng.shuffle(&mut faults);
        for fault in faults {
            sleep(rng.f64());
            let began = now();
            rig.inflict(fault, &mut rng);
            within(20.0, &format!("recovery from {fault:?}"), || rig.is_well(BUSY + QUIET));
            spells.push(Spell { fault, began, ended: now() });
        }
        footprints.extend(spares_daemon.then(|| rig.footprint()));
        if now() - started >= seconds {
            break;
        }
    }
    if let [_, (memory, descriptors), .., (last_memory, last_descriptors)] = footprints[..] {
        println!("memory {memory:.1} MB, then {last_memory:.1} MB; descriptors {descriptors}, then {last_descriptors}");
        assert!(last_memory < memory * 1.25 && last_descriptors <= descriptors + 8, "{footprints:?}");
    }
    spells
}
