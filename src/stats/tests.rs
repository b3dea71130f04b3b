use std::io::Write;

use super::*;
use crate::key::IdKind;
use crate::time::{MINUTE, SECOND};

fn intake(top: usize, min_rate: f64) -> Intake {
    let hot = Hot { top, min_rate, half_life: MINUTE };
    let cache = |name: &str, key, kind| {
        (name.to_owned(), KeySpace { template: Template::parse(key).unwrap(), kinds: vec![kind] }, true, hot)
    };
    let mut intake = Intake::default();
    intake.set_caches(
        [cache("product", "product:{id}", IdKind::Integer), cache("tag", "tag:{id}", IdKind::Text)].into_iter(),
    );
    intake
}

fn hot(intake: &mut Intake, cache: &str, elapsed: i64) -> Vec<String> {
    let heat = intake.heat(cache).unwrap();
    heat.tick(elapsed);
    heat.hot().iter().map(|(id, _)| id.to_string()).collect()
}

#[test]
fn lines_as_tools_write_them() {
    let mut intake = intake(10, 0.0);
    let good =
        "\u{feff}product:1,9\r\n\"product:2\";\"8\"\n product:3\t7 \n\nproduct:4#2,6\nproduct:5\ntag:a,b,2\ntag:c,d\n";
    let bad = b"key,count\nproduct:12abc\nproduct:6,-1\nproduct:7,NaN\nproduct:007\ntag:\xff\n";
    intake.record_lines(&[good.as_bytes(), bad].concat(), None, 0.5);
    assert_eq!(intake.received, Received { accepted: 7, unmatched: 1, malformed: 5 });
    assert_eq!(hot(&mut intake, "product", SECOND), ["1", "2", "3", "4", "5"]);
    assert_eq!(intake.heat("product").unwrap().hot()[0].1, 18.0);
    assert_eq!(hot(&mut intake, "tag", SECOND), ["a,b", "c,d"]);
}

#[test]
fn a_pattern_picks_the_key_from_a_log() {
    let mut intake = intake(10, 0.0);
    let pattern =
        Pattern { regex: Regex::new(r"GET /p/(?<id>\w+)").unwrap(), key: Template::parse("product:{id}").ok() };
    intake.record_lines(b"::1 \"GET /p/7 HTTP/1.1\" 200 \xff\n::1 \"GET /about\"\n", Some(&pattern), 1.0);
    assert_eq!(hot(&mut intake, "product", SECOND), ["7"]);
}

#[test]
fn ten_million_distinct_keys_leave_it_flat_and_the_hot_ones_in_place() {
    let mut intake = intake(100, 0.0);
    let heat = intake.heat("product").unwrap();
    for n in 0..10_000_000u32 {
        heat.add(itoa::Buffer::new().format(if n % 50 == 0 { n / 50 % 100 } else { 1000 + n }).into(), 1.0, 1.0);
        assert!(heat.tracked() <= 50_400);
    }
    assert!(hot(&mut intake, "product", SECOND).iter().all(|id| id.len() <= 2));
}

#[test]
fn a_sudden_key_overtakes_old_ones_and_cools_again() {
    let mut intake = intake(5, 1.0);
    let mut second = |sudden: f64| {
        (1..=5).for_each(|id| intake.record(&format!("product:{id}"), 10.0, 1.0));
        intake.record("product:99", sudden, 1.0);
        hot(&mut intake, "product", SECOND).contains(&"99".into())
    };
    assert!((0..600).all(|_| !second(0.0)));
    assert!(second(200.0), "within one second of twenty times the others' rate");
    assert!((0..30).any(|_| !second(0.0)));
    assert!((0..600).any(|_| hot(&mut intake, "product", SECOND).is_empty()), "keys that nobody reads are let go");
}

#[test]
fn keys_of_equal_heat_do_not_flap() {
    let (mut intake, mut rng) = (intake(10, 0.0), fastrand::Rng::with_seed(3));
    let heat = intake.heat("product").unwrap();
    let mut second = || {
        (0..600).for_each(|_| heat.add(rng.u8(0..20).to_string().into(), 1.0, 1.0));
        heat.tick(SECOND)
    };
    assert_eq!((0..300).map(|_| second()).skip(20).filter(|&changed| changed).count(), 0);
}

#[test]
fn a_file_is_followed_through_rotation_and_truncation() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("access.log");
    let append = |path: &std::path::Path, text: &str| {
        std::fs::File::options().create(true).append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap()
    };
    let mut follower = Follower::new(path.clone());
    assert!(follower.read().is_err());
    let mut next = || String::from_utf8(follower.read().unwrap()).unwrap();
    append(&path, "a\nhal");
    assert_eq!([next(), next()], ["a\n", ""]);
    std::fs::rename(&path, path.with_extension("1")).unwrap();
    append(&path.with_extension("1"), "f\n");
    append(&path, "new\n");
    assert_eq!([next(), next()], ["half\n", "new\n"]);
    std::fs::write(&path, "truncated and longer\n").unwrap();
    assert_eq!(next(), "truncated and longer\n");
    append(&path, &format!("{}\nafter\n", "x".repeat(300_000)));
    assert_eq!((next() + &next()).trim(), "after");
}

#[test]
fn a_long_log_is_not_replayed_because_it_could_not_be_opened_at_first() {
    let folder = tempfile::tempdir().unwrap();
    let mut follower = Follower::new(folder.path().join("log"));
    assert!(follower.read().is_err());
    std::fs::write(folder.path().join("log"), "old\n".repeat(1 << 20) + &"new\n".repeat(1 << 20)).unwrap();
    assert!(follower.read().unwrap().trim_ascii_start().starts_with(b"new\n"));
}
