//! The scheduler in simulated time, against a model of Redis's expiries and a source with a budget.

use std::num::NonZeroU64;

use super::*;
use crate::cache::Expiry;
use crate::time::{DAY, HOUR, MINUTE};
use crate::whitelist::ListBuilder;

const START: Millis = 1_800_000_000_000;

struct Simulation {
    agenda: Agenda,
    timing: Timing,
    now: Millis,
    rng: fastrand::Rng,
    /// By id: when Redis will expire it, and when it was last read.
    expires: Vec<Millis>,
    read_at: Vec<Millis>,
    /// Ids each second, in batches of a quarter of that.
    rate: usize,
    is_source_up: bool,
    in_flight: Vec<Batch>,
    lapses: usize,
    reads: Vec<(Millis, usize)>,
}

fn rule(name: &str, ids: impl Iterator<Item = usize>, terms: Terms) -> Membership {
    let mut list = ListBuilder::default();
    ids.for_each(|id| _ = list.push(&id.to_string(), 0));
    Membership { rule: name.into(), ids: Some(Arc::new(list.finish().unwrap())), terms }
}

fn lasting(seen: Seen) -> (Seen, Expiry) {
    (seen, Expiry::absent(0).lasting(seen.expires))
}

impl Simulation {
    fn new(keys: usize, ttl: Millis, rate: usize, seed: u64) -> Self {
        let timing = Timing { ttl, null_ttl: ttl, jitter: 0.1, max_stale: 6 * ttl, settle: SECOND, full_read: HOUR };
        let mut agenda = Agenda::new(timing, START);
        agenda.set_rules(vec![rule("all", 0..keys, Terms::LISTED)], START);
        agenda.set_keeping(true, START);
        let (expires, read_at, rng) = (vec![0; keys], vec![0; keys], fastrand::Rng::with_seed(seed));
        Self {
            agenda,
            timing,
            now: START,
            rng,
            expires,
            read_at,
            rate,
            is_source_up: true,
            in_flight: Vec::new(),
            lapses: 0,
            reads: Vec::new(),
        }
    }

    fn seen(&self, id: usize) -> Seen {
        if self.expires[id] > self.now {
            Seen { stamp: self.expires[id] as u32, expires: self.expires[id] }
        } else {
            Seen::ABSENT
        }
    }

    fn write(&mut self, id: usize, until: Millis) -> Seen {
        self.lapses += usize::from((1..=self.now).contains(&self.expires[id]));
        self.expires[id] = self.expires[id].max(until);
        self.seen(id)
    }

    /// A quarter of a second: the chores, then one batch. Passes end in any order, and most at once.
    fn step(&mut self) {
        self.now += SECOND / 4;
        self.agenda.tick(self.now);
        let probes = self.agenda.take_probes(usize::MAX);
        let found: Vec<_> = probes.iter().map(|probe| Some(lasting(self.seen(probe.id.parse().unwrap())))).collect();
        self.agenda.looked(&probes, &found, self.now);
        let items = self.agenda.take_rescues(usize::MAX, self.now);
        let rescued = items.iter().map(|item| self.rescue(item)).collect();
        self.agenda.rescued(&items, rescued, self.now);

        self.in_flight.extend(self.agenda.take(self.rate / 4, self.now));
        self.rng.shuffle(&mut self.in_flight);
        let staying = usize::from(self.rng.u8(..4) == 0).min(self.in_flight.len());
        for batch in self.in_flight.split_off(staying) {
            self.reads.push((self.now, batch.items.len()));
            let outcomes = batch.items.iter().map(|item| self.pass(item)).collect();
            self.agenda.finish(batch, outcomes, self.now);
        }
    }

    fn rescue(&mut self, item: &Item) -> Rescued {
        let id = item.id.parse().unwrap();
        match self.seen(id) {
            Seen::ABSENT => Rescued::Declined(Seen::ABSENT),
            _ => Rescued::Extended {
                seen: self.write(id, self.timing.stale_at(false, item.read_at).min(self.now + self.timing.ttl)),
                carried: None,
            },
        }
    }

    fn pass(&mut self, item: &Item) -> Outcome {
        let id = item.id.parse().unwrap();
        if !self.is_source_up || self.agenda.may_write(item, self.now, self.now).is_none() {
            return Outcome::Deferred;
        }
        let change = if self.seen(id) == Seen::ABSENT { Change::Filled } else { Change::None };
        let until = self.now + self.timing.ttl + self.rng.i64(0..self.timing.ttl / 10);
        self.read_at[id] = self.now;
        Outcome::Confirmed(Confirmed {
            digest: NonZeroU64::MIN,
            version: 0,
            is_marker: false,
            read_at: self.now,
            seen: self.write(id, until),
            change,
            writes: 0,
            carried: None,
        })
    }

    fn run(&mut self, length: Millis) {
        for step in 0..length / (SECOND / 4) {
            self.step();
            while step % 100 == 0 && self.agenda.take_confirmations().has_more {}
        }
    }

    fn present(&self) -> usize {
        self.expires.iter().filter(|&&at| at > self.now).count()
    }
}

#[test]
fn a_million_keys_are_kept_through_a_day_with_a_flat_load() {
    let mut day = Simulation::new(1_000_000, 2 * HOUR, 4000, 1);
    day.run(DAY);
    assert_eq!((day.lapses, day.present(), day.agenda.losses()), (0, 1_000_000, (0, 0)));
    // They were all warmed within five minutes, and have drifted apart.
    let mut by_ten_minutes = [0; 144];
    day.reads.iter().for_each(|(at, ids)| by_ten_minutes[((at - START - 1) / (10 * MINUTE)) as usize] += ids);
    let steady = 1_000_000 * 10 * MINUTE as usize / day.timing.period(false, None) as usize;
    assert!(by_ten_minutes[3..].iter().all(|ids| ids.abs_diff(steady) < steady / 10), "{by_ten_minutes:?}");
    assert!(day.reads.iter().map(|(_, ids)| ids).sum::<usize>() / day.reads.len() >= 500, "batches are full");
}

#[test]
fn an_outage_is_bridged_up_to_max_stale_and_no_further() {
    let mut outage = Simulation::new(2000, MINUTE, 400, 2);
    outage.run(2 * MINUTE);
    outage.is_source_up = false;
    outage.run(5 * MINUTE);
    assert_eq!((outage.present(), outage.lapses), (2000, 0));
    assert!(outage.agenda.census(outage.now).total.lapsing > 0, "the lapse is announced before it comes");
    outage.run(MINUTE + SECOND);
    assert_eq!(outage.present(), 0);
}

#[test]
fn no_interleaving_of_events_drops_a_key_or_lets_one_lapse() {
    const KEYS: usize = 300;
    for seed in 0..60 {
        let (mut world, mut rng) = (Simulation::new(KEYS, 30 * SECOND, 200, seed), fastrand::Rng::with_seed(seed));
        let (all, mut errands) = (rule("all", 0..KEYS / 2, Terms::LISTED), Vec::new());
        world.agenda.set_rules(vec![all.clone()], START);
        for _ in 0..400 {
            let (id, now) = (rng.usize(..KEYS), world.now);
            match rng.u8(..12) {
                0 => world.expires[id] = 0,
                1 if world.expires[id] > now => world.expires[id] = now + rng.i64(8..100) * SECOND,
                2 => world.agenda.invalidate(&id.to_string(), now),
                3 => errands.push(world.agenda.begin_errand(
                    [id.to_string().as_str()].into_iter(),
                    Lane::Asked,
                    rng.bool(),
                    now,
                )),
                4 => errands.pop().into_iter().for_each(|errand| world.agenda.end_errand(errand, now)),
                5 => {
                    let terms =
                        Terms { refresh: rng.bool().then_some(5 * SECOND), paused: rng.bool(), ..Terms::LISTED };
                    world.agenda.set_rules(vec![all.clone(), rule("other", id..KEYS, terms)], now);
                }
                6 => world.agenda.survey(),
                _ => {}
            }
            world.agenda.notice(&id.to_string(), now);
            world.step();
            assert!(world.expires[..KEYS / 2].iter().all(|&at| at == 0 || at > world.now), "seed {seed}: a key lapsed");
        }
        world.agenda.set_rules(vec![all], world.now);
        world.run(10 * SECOND);
        assert!(
            errands.iter().all(|&errand| world.agenda.progress(errand).done() == 1),
            "seed {seed}: a reader was left waiting"
        );
        let delisted = world.read_at[KEYS / 2..].to_vec();
        world.run(2 * MINUTE);
        assert_eq!(world.present(), KEYS / 2, "seed {seed}: the listed keys stay, and only they");
        assert_eq!((world.agenda.table.len(), &world.read_at[KEYS / 2..]), (KEYS / 2, &delisted[..]), "seed {seed}");
    }
}

#[test]
fn overlapping_rules_read_a_key_once_on_the_strictest_terms() {
    let mut world = Simulation::new(100, 10 * MINUTE, 400, 3);
    let strict = Terms { refresh: Some(10 * SECOND), ..Terms::LISTED };
    world.agenda.set_rules(
        vec![rule("all", 0..100, Terms::LISTED), rule("strict", 0..1, strict), rule("again", 0..1, strict)],
        START,
    );
    for _ in 0..10 {
        world.run(10 * SECOND);
        assert!(world.now - world.read_at[0] <= 10 * SECOND);
    }
    assert!(world.reads.iter().map(|(_, ids)| ids).sum::<usize>() < 100 + 14 + 100 / 2);
}

#[test]
fn a_key_that_is_slow_to_rebuild_is_refreshed_earlier() {
    let overdue_after = |took: Millis| {
        let mut world = Simulation::new(1, MINUTE, 400, 4);
        world.run(SECOND);
        world.agenda.invalidate("0", world.now);
        let (batch, seen) = (world.agenda.take(1, world.now).unwrap(), Seen { stamp: 1, expires: world.now + MINUTE });
        let confirmed = Confirmed {
            digest: NonZeroU64::MIN,
            version: 0,
            is_marker: false,
            read_at: world.now,
            seen,
            change: Change::None,
            writes: 0,
            carried: None,
        };
        world.agenda.finish(batch, vec![Outcome::Confirmed(confirmed)], world.now + took);
        world.agenda.renewal(0, &Terms::LISTED).1 - world.now
    };
    assert_eq!([10, 4 * SECOND].map(overdue_after), [50 * SECOND, 42 * SECOND]);
}

/// One key, confirmed and staged for an edge that is a second away. Returns the edge and the key's expiry.
fn staged_key() -> (Simulation, Millis, Expiry) {
    let mut world = Simulation::new(1, MINUTE, 400, 5);
    world.run(SECOND);
    let (edge, expiry) = (world.now + SECOND, Expiry { stamp: world.expires[0], skew: 0 });
    world.agenda.set_rules(vec![rule("all", 0..1, Terms { edge, stage_from: 0, ..Terms::LISTED })], world.now);
    let batch = world.agenda.take(1, world.now).unwrap();
    let staged = Staged { edge, sha: [1; 20], expiry, next: Next::Row("sale".into()) };
    world.agenda.finish(batch, vec![Outcome::Staged(Some(Box::new(staged)))], world.now);
    (world, edge, expiry)
}

fn pass_the_edge(agenda: &mut Agenda, edge: Millis) {
    agenda.set_rules(vec![rule("all", 0..1, Terms { last_edge: edge, fresh_since: edge, ..Terms::LISTED })], edge);
}

#[test]
fn a_key_that_is_extended_while_it_waits_for_its_switch_is_still_switched() {
    let (Simulation { mut agenda, .. }, edge, old) = staged_key();
    pass_the_edge(&mut agenda, edge);
    let (late, new) = (old.stamp - SECOND, Expiry { stamp: old.stamp + MINUTE, skew: 0 });
    agenda.tick(late);
    let (items, seen) = (agenda.take_rescues(1, late), Seen { stamp: new.stamp as u32, expires: new.stamp });
    agenda.rescued(&items, vec![Rescued::Extended { seen, carried: Some((old.stamp, new, None)) }], late);
    assert_eq!(agenda.take_switches(1, 1, late)[0].1.expiry, new);
}

#[test]
fn a_row_that_was_read_after_the_edge_is_not_replaced_by_the_staged_one() {
    let (mut world, edge, _) = staged_key();
    world.agenda.begin_errand(["0"].into_iter(), Lane::Asked, false, world.now);
    let batch = world.agenda.take(1, world.now).unwrap();
    pass_the_edge(&mut world.agenda, edge);
    world.now = edge;
    let outcome = world.pass(&batch.items[0]);
    world.agenda.finish(batch, vec![outcome], edge);
    assert!(world.agenda.take_switches(1, 1, edge).is_empty());
    world.run(5 * MINUTE);
    assert_eq!((world.present(), world.lapses), (1, 0));
}

#[test]
fn a_restart_stages_again_what_has_moved_since_its_fence_was_stored() {
    for moved in [0, SECOND] {
        let (mut old, edge, expiry) = staged_key();
        let (mut agenda, now) = (Agenda::new(old.timing, old.now), old.now);
        agenda.set_rules(vec![rule("all", 0..1, Terms { edge, stage_from: 0, ..Terms::LISTED })], now);
        agenda.restore_confirmations(old.agenda.confirmations(0..1).into_iter(), false, now);
        agenda.restore_staged(old.agenda.take_stage_records().records.into_iter());
        agenda.set_keeping(true, now);
        let (probes, expires) = (agenda.take_probes(1), expiry.stamp + moved);
        // With a logical expiry, the stamp that is seen is not the one in Redis.
        let found = (Seen { stamp: 7, expires }, Expiry { stamp: expires, skew: 0 });
        agenda.looked(&probes, &[Some(found)], now);
        assert_eq!(agenda.census(now).total.unstaged, u64::from(moved > 0));
        assert_eq!(agenda.take(1, now).map(|batch| batch.lane), (moved > 0).then_some(Lane::Stage));
    }
}
