//! What a build's steps leave in their VM is what its template has.

use std::fs;

use crate::harness::Fleet;

#[test]
#[ignore = "bakes several snapshots"]
fn layers_keep_every_change_and_copy_follows_dockers_rules() {
    let (fleet, folder) = (Fleet::start(), tempfile::tempdir().unwrap());
    let steps = (1..=12).map(|seed| format!("RUN python3 /churn.py change {seed} 60\n"));
    let last = "RUN python3 /churn.py describe /w >/high";
    let dockerfile = [include_str!("Dockerfile"), &steps.collect::<String>(), last].concat();
    fs::write(folder.path().join("Dockerfile"), dockerfile).unwrap();
    fs::write(folder.path().join("churn.py"), include_str!("churn.py")).unwrap();
    // In two goes, so that neither outlasts the harness's patience.
    for options in ["--target low", ""] {
        let words = format!("template build churned --dockerfile Dockerfile {options}");
        fleet.mayfly(&words).in_folder(&folder).finish().expect(0);
    }

    let script = "set -e; [ $(wc -l </low) -gt 40 ]; [ $(wc -l </high) -gt 40 ]
        python3 /churn.py describe /w | diff /high -
        python3 /churn.py describe /copy links | diff /low -
        find /out /bin /usr/bin/tool /made/later /usr/share/doc -printf '%p %y %m %U:%G\\n' | LC_ALL=C sort
        [ ! -e /usr/share/perl5 ]; [ -n \"$(ls /perl5)\" ]; cat /out/new/link";
    let expected = "\
/bin l 777 0:0
/made/later d 755 0:0
/made/later/c.log f 644 0:0
/out d 755 70:70
/out/new d 755 70:70
/out/new/a.txt f 4711 70:70
/out/new/b.txt f 644 70:70
/out/new/c.log f 644 0:0
/out/new/link f 644 70:70
/out/renamed f 600 5:6
/out/tree d 750 0:0
/out/tree/bin d 755 0:0
/out/tree/bin/tool f 644 0:0
/out/tree/sub d 755 0:0
/out/tree/sub/s f 644 0:0
/usr/bin/tool f 644 0:0
/usr/share/doc d 755 0:0
/usr/share/doc/only f 644 0:0
b
";
    assert_eq!(fleet.run("--template churned --profile root", script).ok(), expected);
}
