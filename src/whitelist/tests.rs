use super::*;
use crate::key::IdKind::{self, Integer, Text};
use crate::key::{Template, show};

fn read(name: &str, bytes: &[u8], key: &str, kinds: &[IdKind], columns: &[&str]) -> Result<Vec<String>, String> {
    let space = KeySpace { template: Template::parse(key).unwrap(), kinds: kinds.to_vec() };
    let reading = Reading {
        columns: columns.iter().map(|&name| name.into()).collect(),
        sheet: None,
        encoding: encoding_rs::UTF_8,
    };
    let list = parse(Path::new(name), bytes, &reading, &space).map_err(|problem| problem.to_string())?;
    Ok(list.iter().map(show).collect())
}

fn skus(name: &str, bytes: &[u8]) -> Result<Vec<String>, String> {
    read(name, bytes, "product:{id}", &[Integer], &["sku"])
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/whitelists").join(name)).unwrap()
}

#[test]
fn files_as_people_save_them() {
    let utf16: Vec<u8> =
        "\u{feff}名\tsku\r\n杯\t71\r\n灯\t72\r\n桌\t73\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let gbk = encoding_rs::GBK.encode("名称,sku\r\n杯子,71\r\n台灯,72\r\n书桌,73\r\n").0;
    let files: [(&str, &[u8]); 17] = [
        ("plain.txt", b"71\n72\n73\n"),
        ("mac.txt", b"71\r72\r73\r"),
        ("typed.txt", "# a, b\r\n 71 \r\n\r\n\u{3000}７２\u{a0}\r\n71\r\n#74\r\n73 # desk".as_bytes()),
        ("keys.txt", b"product:71\nproduct:72\n73\n"),
        ("bom.csv", "\u{feff}Name,SKU\r\n杯,71\r\n#1 lamp,72\r\n桌,73\r\n,\r\n".as_bytes()),
        ("floats.csv", b"sku,price\n71.0,1.5\n72.00,2\n73.0,3\n"),
        ("title.csv", b"Sale 2027;;\r\n;;\r\nname;Sku;price\r\n\"a; b\";71;1,5\r\n\"c\nd\";72;2\r\ne;73;3\r\n"),
        ("sep.csv", b"sep=|\nname|sku\na|71\nb|72\nc|73\n"),
        ("guarded.csv", b"sku\n\"=\"\"71\"\"\"\n'72\n\"73\"\n"),
        ("joined.csv", b"name,sku\na,71\nname,sku\nb,72\nc,73\n"),
        ("trailing.csv", b"71,\n72,\n73,\n"),
        ("unicode.txt", &utf16),
        ("gbk.csv", &gbk),
        ("ids.json", b"[71, \"72\",\n \"product:73\"]"),
        ("-", br#"[{"SKU": 71}, {"sku": "72"}, {"a": [], "sku": 73}]"#),
        ("titled.xlsx", &fixture("titled.xlsx")),
        ("bare.xlsx", &fixture("bare.xlsx")),
    ];
    for (name, bytes) in files {
        assert_eq!(skus(name, bytes), Ok(vec!["71".into(), "72".into(), "73".into()]), "{name}");
    }
}

#[test]
fn damage_is_refused_with_its_place() {
    let long = format!("71\n{}\n", "7".repeat(600));
    let files: [(&str, &[u8], &str); 15] = [
        (
            "a.csv",
            b"name,sku\r\n\r\na,71\r\nb,4.2107E+17\r\n",
            "a.csv:4: the id \"4.2107E+17\" was turned into scientific",
        ),
        ("a.csv", b"title,code\na,71\n", "a.csv:1: there is no column \"sku\"; the columns are \"title\", \"code\""),
        ("a.csv", b"price\n71\n", "there is no column \"sku\""),
        ("a.csv", b"\xb1\xe0\xba\xc5,b\n71,1\n", "encoding"),
        ("a.csv", b"sku,name\n71,\"5 inch\n72,lamp\n", "a.csv:2: a quote opens"),
        ("a.csv", b"name,stock,sku\na,1,71\nb, big,5,72\n", "a.csv:3: this row has more cells"),
        ("a.csv", b"name,sku\na,71\nb,\n", "a.csv:3: this row has no id"),
        ("a.csv", b"sku,SKU\n1,2\n", "two columns"),
        ("a.txt", b"l001\n72\n", "a.txt:1: the id \"l001\" is not a whole number"),
        ("a.txt", b"71\n007\n", "a.txt:2: the id \"007\" has a leading zero"),
        ("a.txt", b"71\n1.000\n", "a.txt:2"),
        ("a.txt", b"421070000000000000.0\n", "float"),
        ("a.txt", long.as_bytes(), "limit of 512 bytes"),
        ("a.json", b"[71,\n72", "a.json:2: this is not a whole JSON array"),
        ("a.xlsx", &fixture("rounded.xlsx"), "a.xlsx:3: cell B3: it is a number of more than 15 digits"),
    ];
    for (name, bytes, expected) in files {
        let message = skus(name, bytes).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    let whole = fixture("titled.xlsx");
    assert!(skus("a.xlsx", &whole[..whole.len() / 2]).unwrap_err().contains("not a whole xlsx"));
}

#[test]
fn a_total_row_is_no_id_but_a_product_may_be_called_total() {
    for (last, is_id) in [("Total,2003,9", false), ("合计：,,9", false), ("Total,2,9", false), ("Total,1003,9", true)]
    {
        let ids = skus("list.csv", format!("name,sku,price\na,1001,4\nb,1002,5\n{last}\n").as_bytes()).unwrap();
        assert_eq!(ids.len(), 2 + usize::from(is_id), "{last}");
    }
}

#[test]
fn text_ids_stay_as_they_are() {
    let ids = ["007", "1.0", "O'Neil", "\"quoted", "a,b", "50% {off}", "#promo", "id"];
    assert_eq!(read("a.txt", ids.join("\n").as_bytes(), "tag:{id}", &[Text], &[]).unwrap(), ids);
    assert_eq!(read("a.txt", b"pear\nfig\n", "p{id}", &[Text], &[]).unwrap(), ["pear", "fig"]);
    assert!(read("a.txt", b"\xb1\xad\n", "tag:{id}", &[Text], &[]).unwrap_err().contains("encoding"));
    assert!(read("-", b"name,code\nmug,A1\n", "tag:{id}", &[Text], &[]).unwrap_err().contains("no column"));
}

#[test]
fn ids_with_several_parts() {
    let files: [(&str, &[u8]); 4] = [
        ("a.csv", b"SKU,name,Shop ID\nx,a,1\ny,b,2\n"),
        ("a.csv", b"1,x\n2,y\n"),
        ("a.txt", b"s:1|x\ns:2|y\n"),
        ("a.json", br#"[[1, "x"], "s:2|y"]"#),
    ];
    for (name, bytes) in files {
        assert_eq!(read(name, bytes, "s:{shop_id}|{sku}", &[Integer, Text], &[]).unwrap(), ["1,x", "2,y"]);
    }
}

#[test]
fn any_layout_of_the_same_ids_reads_the_same() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let ids: Vec<String> = (0..rng.u64(1..60)).map(|n| (n * 1000 + rng.u64(1..1000)).to_string()).collect();
        let (separator, end) = (rng.choice([",", ";", "\t"]).unwrap(), rng.choice(["\n", "\r\n"]).unwrap());
        let (before, after) = (rng.usize(0..3), rng.usize(0..3));
        let row = |filler: &str, id: &str| {
            [vec![filler; before], vec![id], vec![filler; after]].concat().join(separator) + end
        };
        let mut text =
            if rng.bool() { format!("Autumn sale{end}{end}") } else { String::new() } + &row("other", " Sku");
        for id in &ids {
            text += &row(rng.choice(["", "9", "\"a,b;\"\"c\""]).unwrap(), id);
            text += if rng.u8(..) < 20 { end } else { "" };
        }
        assert_eq!(skus("list.csv", text.as_bytes()).as_ref(), Ok(&ids), "seed {seed}");
    }
}

#[test]
fn warming_order_keeps_hot_ids_early_and_survives_storage() {
    let mut builder = ListBuilder::default();
    for (line, id) in (1..).zip((0..5000).rev()) {
        builder.push(&id.to_string(), line).unwrap();
    }
    let list = builder.finish().unwrap().in_warming_order(10, 200);
    assert_eq!(list.iter().take(3).collect::<Vec<_>>(), ["4990", "4991", "4992"]);
    assert!((0..list.len()).all(|index| index.abs_diff(list.line(index) as usize) <= 200));
    let (text, lines) = list.to_stored();
    assert_eq!(IdList::from_stored(text.to_owned(), &lines), list);
}

#[test]
fn a_repeated_id_keeps_its_first_place() {
    for seed in 0..100 {
        let (mut rng, mut builder, mut expected) = (fastrand::Rng::with_seed(seed), ListBuilder::default(), Vec::new());
        let choices = rng.u32(1..400);
        for line in 0..rng.u32(0..200) {
            let id = rng.u32(..choices).to_string();
            builder.push(&id, line).unwrap();
            if expected.iter().all(|(known, _)| *known != id) {
                expected.push((id, line));
            }
        }
        let list = builder.finish().unwrap();
        let found: Vec<_> = (0..list.len()).map(|index| (list.get(index).to_owned(), list.line(index))).collect();
        assert_eq!(found, expected, "seed {seed}");
    }
}

#[test]
fn one_band_is_in_index_order_whatever_the_ids() {
    for seed in 0..200 {
        let (mut rng, mut builder) = (fastrand::Rng::with_seed(seed), ListBuilder::default());
        let (base, prefix) = (rng.u64(..) >> rng.u8(1..64), rng.choice(["", "", "SKU-"]).unwrap());
        (0..100).for_each(|line| builder.push(&format!("{prefix}{}", base + rng.u64(..1 << 26)), line).unwrap());
        let list = builder.finish().unwrap();
        let mut expected: Vec<&str> = list.iter().collect();
        expected.sort_by(|a, b| crate::key::index_order(a, b));
        assert_eq!(list.in_warming_order(100, 100).iter().collect::<Vec<_>>(), expected, "seed {seed}");
    }
}
