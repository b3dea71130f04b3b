//! What a running daemon costs, and how quickly it answers.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Command;

use crate::catalog::{Catalog, LIFTED};
use crate::support::*;
use crate::{keys, quantile, report, spread, timed};

pub fn steady_state() {
    let catalog = Catalog::new(Kind::Postgres, keys());
    catalog.settings(&format!("{LIFTED}HTTP"));
    let daemon = catalog.start();
    catalog.ok("ready all --wait=5m");
    // Keys that were warmed together start to renew after a sixteenth of their period.
    sleep(40.0);
    let counters = || {
        (
            daemon.cpu_seconds(),
            catalog.metric("source_ids_total"),
            catalog.metric("source_query_duration_seconds_count"),
            now(),
        )
    };
    let before = counters();
    sleep(60.0);
    let after = counters();
    report("CPU, % of a core", format!("{:.1}", 100.0 * (after.0 - before.0) / (after.3 - before.3)));
    report("memory, MB", format!("{:.0} (at most {:.0})", daemon.memory("VmRSS"), daemon.memory("VmHWM")));
    report(
        "keys renewed each second, and for each query",
        format!(
            "{:.0}, {:.0}",
            (after.1 - before.1) / (after.3 - before.3),
            (after.1 - before.1) / (after.2 - before.2)
        ),
    );
    assert_eq!(catalog.metric("lapses_total"), 0.0);
}

pub fn commands() {
    let catalog = Catalog::new(Kind::Postgres, keys());
    catalog.settings(&format!("{LIFTED}HTTP"));
    let mut daemon = catalog.start();
    catalog.ok("ready all --wait=5m");
    let seconds =
        |what: &str, work: &dyn Fn()| report(&format!("{what}, s"), spread(&[(); 3].map(|()| timed(work)), 3));
    for command in [
        "status",
        &format!("explain product:{}", catalog.ids[catalog.ids.len() - 1]),
        "ready all",
        "diff",
        "plan",
        "check",
        "check --offline",
    ] {
        seconds(command, &|| drop(catalog.ok(command)));
    }
    seconds("GET /metrics", &|| drop(catalog.get("/metrics")));
    seconds("a saved list with one more id, until that is in Redis", &|| {
        let id = fastrand::u64(10 * keys()..20 * keys());
        writeln!(std::fs::File::options().append(true).open(catalog.path("schedules/ids.txt")).unwrap(), "{id}")
            .unwrap();
        eventually("the reload", || catalog.redis.holds([id]));
    });
    daemon.stop();
    report(
        "a restart, until every key is accounted for, s",
        format!("{:.3}", timed(|| daemon = catalog.start_warm(keys() + 3))),
    );

    let workbook = "import openpyxl\nbook = openpyxl.Workbook(write_only=True)\nsheet = book.create_sheet()\nsheet.append(['name', 'id'])\n\
        for _, line in zip(range(200000), open('schedules/ids.txt')): sheet.append(['Product ' + line.strip(), int(line)])\nbook.save('sale.xlsx')";
    output_of(Command::new("/usr/bin/python3").args(["-c", workbook]).current_dir(&catalog.folder));
    catalog.write("schedules/sale.toml", "[keep.sale]\ncache = 'product'");
    catalog.await_status("rule sale has no list");
    report("feed of an xlsx file of 200,000 rows, s", format!("{:.3}", timed(|| catalog.ok("feed sale sale.xlsx"))));
}

pub fn http() {
    let catalog = Catalog::new(Kind::Postgres, 100_000);
    catalog.settings(&format!("{LIFTED}HTTP"));
    catalog.use_version(false, "hot = { top = 1000 }");
    let (daemon, mut rng) = (catalog.start(), fastrand::Rng::with_seed(2));
    let skewed: String = (0..400_000).map(|_| format!("product:{}\n", 200_000f64.powf(rng.f64()) as u64)).collect();
    let distinct =
        |part: u64| (0..400_000).map(|id| format!("product:{}\n", 1_000_000 + part * 400_000 + id)).collect::<String>();
    for (name, bodies) in [("skewed keys", vec![skewed; 25]), ("distinct keys", (0..25).map(distinct).collect())] {
        let cpu = daemon.cpu_seconds();
        bodies.iter().for_each(|body| catalog.post_stats(body));
        let speed = 10.0 / (daemon.cpu_seconds() - cpu);
        // The allocator returns the bodies' memory within ten seconds.
        sleep(12.0);
        report(
            &format!("10M samples of {name}: million for each CPU second, MB"),
            format!("{speed:.1}, {:.0}", daemon.memory("VmRSS")),
        );
    }
    for name in ["misses", "hits"] {
        let (port, mut latencies) = (catalog.port, Vec::new());
        let seconds = timed(|| {
            std::thread::scope(|scope| {
                let readers: Vec<_> =
                    catalog.ids.chunks(2000).map(|ids| scope.spawn(move || read_through(port, &ids[..400]))).collect();
                latencies.extend(readers.into_iter().flat_map(|reader| reader.join().unwrap()));
            })
        });
        report(
            &format!("read-through, 50 readers, {name}: each second, p99 in ms"),
            format!("{:.0}, {:.1}", latencies.len() as f64 / seconds, quantile(&latencies, 0.99) * 1000.0),
        );
    }
}

fn read_through(port: u16, ids: &[u64]) -> Vec<f64> {
    let mut connection = BufReader::new(std::net::TcpStream::connect(("127.0.0.1", port)).unwrap());
    let mut read = |id: &u64| {
        connection
            .get_mut()
            .write_all(format!("GET /v1/keys/product:{id} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
            .unwrap();
        let head: Vec<String> =
            connection.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert!(head[0].contains("200"), "{head:?}");
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
        connection.read_exact(&mut vec![0; length]).unwrap();
    };
    ids.iter().map(|id| timed(|| read(id))).collect()
}
