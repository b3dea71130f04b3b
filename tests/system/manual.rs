//! The manual, the examples and the schemas are true of this build.

use std::process::Command;

use crate::support::*;

fn read(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

fn pages() -> Vec<String> {
    let docs =
        repository("docs").read_dir().unwrap().map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    docs.filter(|path| path.ends_with(".md")).chain(["README.md".into(), "README.zh-CN.md".into()]).collect()
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    read(page)
        .split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix(&format!("{language}\n")).map(str::to_owned))
        .collect()
}

#[test]
fn every_toml_example_loads() {
    let mut count = 0;
    for (page, example) in
        pages().iter().flat_map(|page| blocks(page, "toml").into_iter().map(move |example| (page, example)))
    {
        let site = Site::empty();
        let settings = "redis.url = 'redis://x'\nhttp.listen = '127.0.0.1:1'\nsource.shop = { url = 'mysql://x', timezone = 'UTC' }\nsource.app.url = 'http://x'";
        let [mut settings, mut schedule, example] =
            [settings, &read("schedules/products.toml"), &example].map(|text| text.parse::<toml::Table>().unwrap());
        // An example is a part of a file, so it is laid over a whole one.
        for (name, value) in example {
            let file = if ["cache", "keep"].contains(&name.as_str()) { &mut schedule } else { &mut settings };
            match (file.get_mut(&name), value) {
                (Some(toml::Value::Table(tables)), toml::Value::Table(more)) => tables.extend(more),
                (_, value) => drop(file.insert(name, value)),
            }
        }
        site.write("keepwarm.toml", settings.to_string());
        site.write("app-token", "Bearer x");
        site.write("schedules/example.toml", schedule.to_string());
        ["bestsellers.csv", "autumn.xlsx"].iter().for_each(|name| site.list(&format!("schedules/{name}"), [1]));
        let checked = site.run("check --offline");
        assert_eq!(checked.code, Some(0), "{page}: {checked:?}");
        count += 1;
    }
    assert!(count > 15);
}

#[test]
fn the_manual_names_every_setting_and_command_and_its_links_lead_somewhere() {
    let (site, manual) = (Site::empty(), pages().iter().map(|page| read(page)).collect::<String>());
    for kind in ["settings", "schedule"] {
        let schema = site.ok(&format!("generate {kind}-schema"));
        assert!(
            schema == read(&format!("schemas/{kind}.schema.json")),
            "run: keepwarm generate {kind}-schema > schemas/{kind}.schema.json"
        );
        let schema: serde_json::Value = serde_json::from_str(&schema).unwrap();
        let tables =
            schema["definitions"].as_object().unwrap().values().filter_map(|table| table["properties"].as_object());
        for name in tables.flat_map(|table| table.keys()) {
            assert!(
                manual.contains(&format!("`{name}`")) || manual.contains(&format!("{name} = ")),
                "the manual lacks {name}"
            );
        }
    }
    let help = site.ok("--help");
    for command in help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next())
        .filter(|name| *name != "help")
    {
        assert_has(&read("docs/commands.md"), &[&format!("`{command}")]);
        assert_has(&site.ok("generate man"), &[&format!(".SS {command}\n")]);
    }
    let links = regex::Regex::new(r"\]\(([^)#:]+)[)#]").unwrap();
    for page in pages() {
        for link in links.captures_iter(&read(&page)) {
            assert!(repository(&page).with_file_name(&link[1]).exists(), "{page} links to {}", &link[1]);
        }
    }
}

/// A shop with a sale in the year 2099, and the manual's text with its dates moved there.
fn shop_with_a_sale() -> (Shop, impl Fn(&str) -> String) {
    let shop = Shop::new(Kind::MariaDb, 2000);
    shop.db.run("CREATE TABLE sale AS SELECT id AS product_id, price - 5 AS price, TIMESTAMP '2099-11-11 00:00:00' AS starts_at, TIMESTAMP '2099-11-12 00:00:00' AS ends_at FROM product");
    shop.settings("timezone = 'Asia/Shanghai'\nHTTP");
    (shop, |text: &str| text.replace("2027-", "2099-"))
}

#[test]
fn the_example_schedules_work_on_a_real_database() {
    let (shop, postponed) = shop_with_a_sale();
    std::fs::remove_dir_all(shop.path("schedules")).unwrap();
    for name in repository("schedules")
        .read_dir()
        .unwrap()
        .map(|entry| format!("schedules/{}", entry.unwrap().file_name().display()))
    {
        shop.write(&name, postponed(&read(&name)));
    }
    shop.ok("check");
    shop.ok("warm");
    assert_eq!((shop.redis.get("product:1"), shop.redis.ask::<u64>("ZCARD home:top10")), (product(1, 10), 10));
}

#[test]
fn the_promotions_guide_runs() {
    let (shop, postponed) = shop_with_a_sale();
    // The lead has begun.
    let opening = jiff::Timestamp::now()
        .in_tz("Asia/Shanghai")
        .unwrap()
        .checked_add(jiff::SignedDuration::from_mins(20))
        .unwrap();
    let [from, until] = [opening.clone(), opening.tomorrow().unwrap()].map(|at| at.strftime("%F %R").to_string());
    let tonight = |text: &str| postponed(text).replace("2099-11-11 00:00", &from).replace("2099-11-12 00:00", &until);
    shop.db.run(&format!("UPDATE sale SET starts_at = '{from}', ends_at = '{until}'"));
    shop.write("schedules/shop.toml", tonight(&blocks("docs/promotions.md", "toml")[0]));
    shop.write("skus.csv", (1001..=1500).fold("name,sku\n".to_owned(), |text, id| text + &format!("x,{id}\n")));
    shop.write("extra.csv", "sku\n7\n");
    let _daemon = shop.start();
    let path = format!("{}:{}", Site::binary_folder().display(), std::env::var("PATH").unwrap());
    let run = |block: &String| {
        output_of(
            Command::new("sh")
                .args(["-ec", &format!("sleep 1\n{}", tonight(block))])
                .env("PATH", &path)
                .current_dir(&shop.folder),
        )
    };
    let said: String = blocks("docs/promotions.md", "sh").iter().map(run).collect();
    assert_has(&said, &["500 added", "Version 2", "5.00", "READY", "All is well", "is paused", "peak source load"]);
    assert!(shop.read("exceptions.csv").contains("id,key,state"));
}
