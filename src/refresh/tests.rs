//! Seeded properties of the decisions that a pass makes.

use super::budget::Ledger;
use super::decide::{Action, Case, Standing, Wanted, decide, enough, target};
use crate::scheduler::{Terms, Timing};
use crate::time::{Millis, NEVER, SECOND};

#[test]
fn no_decision_harms_what_the_application_wrote() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..50_000 {
        let standing = rng.choice([Standing::Absent, Standing::Same, Standing::Differs, Standing::Foreign]).unwrap();
        let wanted = rng.choice([Wanted::Row, Wanted::Marker, Wanted::Nothing]).unwrap();
        let expires = if standing == Standing::Absent { 0 } else { rng.choice([5000, 700_000, NEVER]).unwrap() };
        let holds_marker = if standing == Standing::Same { wanted == Wanted::Marker } else { rng.bool() };
        let case = Case {
            standing,
            wanted,
            holds_marker,
            expires,
            confirming: None,
            is_sliding: rng.bool(),
            target: 600_000,
            enough: 590_000,
            reseal: rng.bool(),
            provisional_until: 9800,
        };
        let is_renewal = wanted == Wanted::Row || holds_marker;
        match decide(&case) {
            Action::Leave => assert!(standing != Standing::Differs, "{case:?}"),
            action if standing == Standing::Foreign => panic!("{action:?} for a foreign value"),
            Action::Provisional { until, then } => {
                assert!(until <= 10 * SECOND && (then >= expires || !is_renewal), "{case:?}")
            }
            action if standing == Standing::Absent => panic!("{action:?} cannot be fenced"),
            Action::Extend { until } => {
                assert!(standing == Standing::Same && until > expires && until < NEVER, "{case:?}")
            }
            Action::Replace { until } => assert!(until >= expires || !is_renewal, "{case:?}"),
            Action::Delete => assert_eq!((standing, wanted), (Standing::Differs, Wanted::Nothing)),
        }
    }
}

#[test]
fn a_ttl_that_is_left_as_enough_still_outlasts_a_hold() {
    let mut rng = fastrand::Rng::with_seed(2);
    for id in 0..20_000 {
        let timing = Timing {
            ttl: rng.i64(1..1000) * SECOND,
            null_ttl: SECOND,
            jitter: rng.f64(),
            max_stale: 0,
            settle: 0,
            full_read: 0,
        };
        let terms = Terms { hold_until: rng.i64(0..3 * timing.ttl), ..Terms::LISTED };
        let aim = target(&timing, &terms, &id.to_string(), false, rng.f64(), 0);
        assert!(enough(&timing, aim, 0) >= timing.ttl.max(terms.hold_until), "{timing:?} {terms:?}");
    }
}

/// One key: a version, and an expiry that is new with every write.
type Held = Option<(u32, Millis)>;

#[derive(Clone, Copy)]
enum Step {
    Observe,
    Load { observed: Held, confirming: bool },
    Commit { observed: Held, confirming: bool, row: u32 },
}

/// Two passes at once, either of which may die at any step, beside an application that commits and then deletes or
/// rewrites. Whatever the order, an outdated row is never left with a lasting TTL.
#[test]
fn no_interleaving_undoes_an_invalidation() {
    const LASTING: Millis = 1_000_000;
    let mut lasting_writes = 0;
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut row, mut invalidated, mut held, mut passes) = (0, 0, None::<(u32, Millis)>, [Step::Observe; 2]);
        for tick in 1..100 {
            let pass = &mut passes[rng.usize(..2)];
            match (rng.u8(..10), *pass) {
                (0, _) if row == invalidated => row += 1,
                (1, _) => (invalidated, held) = (row, rng.bool().then_some((row, LASTING + tick))),
                (2, _) if rng.u8(..4) == 0 => *pass = Step::Observe,
                (_, Step::Observe) => *pass = Step::Load { observed: held, confirming: false },
                (_, Step::Load { observed, confirming }) => *pass = Step::Commit { observed, confirming, row },
                (_, Step::Commit { observed, confirming, row }) => {
                    let standing = observed.map_or(Standing::Absent, |(version, _)| {
                        if version == row { Standing::Same } else { Standing::Differs }
                    });
                    let (expires, target) = (observed.map_or(0, |(_, at)| at), LASTING + 100 * tick + 99);
                    let case = Case {
                        standing,
                        wanted: Wanted::Row,
                        holds_marker: false,
                        expires,
                        confirming: confirming.then_some(0),
                        is_sliding: false,
                        target,
                        enough: target,
                        reseal: false,
                        provisional_until: tick,
                    };
                    *pass = Step::Observe;
                    match decide(&case) {
                        _ if held != observed => {}
                        Action::Provisional { until, .. } => {
                            (held, *pass) =
                                (Some((row, until)), Step::Load { observed: Some((row, until)), confirming: true })
                        }
                        Action::Extend { until } | Action::Replace { until } => {
                            (held, lasting_writes) = (Some((row, until)), lasting_writes + 1)
                        }
                        Action::Leave | Action::Delete => {}
                    }
                }
            }
            assert!(held.is_none_or(|(version, at)| version >= invalidated || at < LASTING), "seed {seed}");
        }
    }
    assert!(lasting_writes > 10_000);
}

#[test]
fn the_ledger_holds_whenever_the_database_counts_a_query() {
    const MOST: usize = 1250;
    for seed in 0..30 {
        let (mut rng, mut ledger) = (fastrand::Rng::with_seed(seed), Ledger::default());
        let (mut running, mut counted) = (Vec::<(Millis, usize)>::new(), Vec::new());
        for now in (0..20 * SECOND).step_by(5) {
            running.extract_if(.., |(ends, _)| *ends <= now).for_each(|(_, ids)| ledger.spend(ids, now));
            let ids = rng.usize(1..=250);
            if ledger.reserve(ids, MOST, now).is_ok() {
                let ends = now + rng.choice([5, 5, 50, 3000]).unwrap();
                counted.push((rng.i64(now..=ends), ids));
                running.push((ends, ids));
            }
        }
        let from = |start: Millis| {
            counted.iter().filter(|(at, _)| (start..=start + SECOND).contains(at)).map(|(_, ids)| ids).sum::<usize>()
        };
        assert!((MOST / 2..=MOST).contains(&counted.iter().map(|(at, _)| from(*at)).max().unwrap()), "seed {seed}");
    }
}
