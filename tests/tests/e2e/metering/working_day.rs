//! Finding what is wrong, settling it, and explaining a number.

use super::*;

const BILL: &str = "bill --from 2024-03-05 --to 2024-03-06";

#[tokio::test]
async fn each_act_changes_the_total_and_stays_on_record() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let day = async || ask(&cluster, "rollup all day", "total").await;
    ingest(&cluster, &hourly("m", [5420, 5422, 1, 2, 3, 4])).await?;
    assert_eq!(ask(&cluster, "exceptions", "meter,time,kind").await?, ["m,2024-03-05T02:00:00Z,fall"]);
    assert_eq!(ask(&cluster, BILL, "total,exceptions").await?, ["5,1"]);

    let swap = ask(&cluster, "settle swap m 2024-03-05T01:30Z --old 5425 --new 0 --reason replaced", "load").await?;
    assert_eq!(ask(&cluster, BILL, "total,exceptions").await?, ["9,0"]);
    ask(&cluster, "settle correct m 2024-03-05T05:00Z --value 6 --reason photo", "load").await?;
    assert_eq!(day().await?, ["11"]);
    let versions = ask(&cluster, "readings m --from 2024-03-05T05:00Z", "value,status,note").await?;
    assert!(versions[0].starts_with("4,replaced,") && versions[1] == "6,counts,photo", "{versions:?}");
    ask(&cluster, "settle void m 2024-03-05T05:00Z --reason unreadable", "load").await?;
    assert_eq!(day().await?, ["8"]);

    ask(&cluster, &format!("loads void {} --reason mistake", swap[0]), "rows").await?;
    assert_eq!(day().await?, ["4"]);
    ask(&cluster, "settle dismiss m 2024-03-05T02:00Z --reason known", "load").await?;
    assert_eq!(ask(&cluster, BILL, "total,exceptions").await?, ["4,0"]);
    assert_eq!(ask(&cluster, "loads", "reason").await?, ["", "replaced", "photo", "unreadable", "mistake", "known"]);
    cluster.run(&["verify"]).await?;
    Ok(())
}

#[tokio::test]
async fn an_accepted_leap_is_booked() -> Result<()> {
    let cluster = cluster(1).start().await?;
    ingest(&cluster, &hourly("m", [300, 301, 302, 303, 18_000])).await?;
    ask(&cluster, "settle accept m 2024-03-05T04:00Z --reason burst", "load").await?;
    assert_eq!(totals(&cluster, "all day").await?, ["all,2024-03-05,17700"]);
    assert!(ask(&cluster, "exceptions", "kind").await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_wrong_load_is_voided_as_a_whole() -> Result<()> {
    let cluster = cluster(1).start().await?;
    ingest(&cluster, &hourly("a", [10, 12])).await?;
    ingest(&cluster, &(hourly("a", [10_000, 12_000]) + &hourly("b", [0, 5000]))).await?;
    let wrong = ask(&cluster, "loads", "load").await?.pop().unwrap();
    assert_eq!(ask(&cluster, &format!("loads void {wrong} --reason litres"), "meters,rows").await?, ["2,4"]);
    assert_eq!(totals(&cluster, "all day").await?, ["all,2024-03-05,2"]);
    Ok(())
}

#[tokio::test]
async fn a_total_is_explained_down_to_its_meters_whatever_their_names() -> Result<()> {
    let cluster = cluster(1).start().await?;
    import(&cluster, "meter,Street,City\n=1+1,a/b,Tromsø\nb,c,Tromsø\nc,b,Tromsø/a\nmute,c,Tromsø\n").await?;
    ingest(&cluster, &[hourly("=1+1", [0, 1, 2]), hourly("b", [5, 35]), hourly("c", [0, 400, 800])].concat()).await?;

    let members = async |query| ask(&cluster, query, "member,total").await;
    assert_eq!(members("rollup city month").await?, ["Tromsø,32", "Tromsø/a,800"]);
    assert_eq!(members("rollup street month --within city=Tromsø").await?, ["a/b,2", "c,30"]);
    assert_eq!(members("rollup meter month --within street=a/b").await?, ["'=1+1,2"]);
    assert_eq!(ask(&cluster, "rollup street day --member a/b", "coverage").await?, ["0.083"]);
    assert_eq!(ask(&cluster, "top --limit 2", "meter,total").await?, ["c,800", "b,30"]);
    assert_eq!(ask(&cluster, "meters silent --since 2024-03-05T01:30Z", "member,meter").await?, ["c,b", "c,mute"]);

    let part = "bill --from 2024-03-05T00:30Z --to 2024-03-05T02:00Z --meter c";
    assert_eq!(ask(&cluster, part, "total,opening,closing,interpolated").await?, ["600,200,800,opening"]);
    let unbilled = ask(&cluster, &format!("{BILL} --meter mute"), "total,problem").await?;
    assert!(unbilled[0].starts_with(',') && unbilled[0].len() > 1, "{unbilled:?}");

    assert!(ask(&cluster, "windows add hour", "window").await?.contains(&"hour".into()));
    assert_eq!(ask(&cluster, "rollup all hour", "total").await?, ["431", "401"]);
    Ok(())
}

#[tokio::test]
async fn labels_that_differ_in_case_and_the_one_that_the_dictionary_gives_are_one_register() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let load = async |label: &[&str], rows: &str| {
        let path = file(&cluster, "readings.csv", &format!("{HEADER}\n{rows}"))?;
        cluster.run(&[&["ingest", &path, "--wait"], label].concat()).await
    };
    let (first, second) = ("m,2024-03-05T01:00:00Z,10\n", "m,2024-03-05T02:00:00Z,13\n");
    import(&cluster, "meter,quantity\nm,kWh").await?;
    load(&["--quantity", "kWh"], first).await?;
    load(&["--quantity", "KWH"], second).await?;
    assert_eq!(ask(&cluster, "rollup all day", "quantity,total").await?, ["kWh,3"]);
    assert!(ask(&cluster, "exceptions", "kind").await?.is_empty());

    load(&[], &[first, second, "m,2024-03-05T03:00:00Z,17\n"].concat()).await?;
    load(&["--quantity", "kWh"], "m,2024-03-05T04:00:00Z,19\n").await?;
    assert_eq!(ask(&cluster, "rollup all day", "quantity,total").await?, ["kWh,9"]);
    assert_eq!(ask(&cluster, "bill --from 2024-03-05 --to 2024-03-06", "quantity,total").await?, ["kWh,9"]);
    assert!(ask(&cluster, "exceptions", "kind").await?.is_empty());
    cluster.run(&["verify"]).await?;

    // The void goes with the labelled readings when the dictionary parts them from the others again.
    cluster.run(&["loads", "void", "4", "--reason", "wrong file"]).await?;
    import(&cluster, "meter,quantity\nm,m3").await?;
    assert_eq!(ask(&cluster, "rollup all day", "quantity,total").await?, ["kWh,3", "m3,7"]);
    Ok(())
}
