//! From a file to enforced, beside nginx loading the same entries as a `geo` list.

use std::{fs, time::Instant};

use sidegate_harness::{
    fleet::{pair, shop},
    grpc, nginx,
    process::output,
};

use crate::{peers::Bench, table};

pub fn run(bench: &Bench) {
    table(
        "`ban import` until in force",
        &[
            "Entries",
            "Sidegate, s",
            "nginx `geo`, s",
            "Control plane's peak, MB",
            "Sidecar's peak, MB",
        ],
    );
    let (file, geo) =
        (bench.folder.path().join("import.txt"), bench.folder.path().join("import.geo"));
    for count in [200_000, 2_000_000, 10_000_000] {
        let entries = grpc::addresses(0..count);
        fs::write(&file, entries.join("\n")).unwrap();
        let ((control, sidecar), started) = (pair(&shop(&bench.upstreams, "")), Instant::now());
        control
            .run(&format!("ban import {} --timeout 2m", file.display()))
            .expect(0, "In force on 1 sidecar");
        let own = started.elapsed().as_secs_f64();
        let peer = (count <= 2_000_000).then(|| {
            fs::write(&geo, entries.join(" 1;\n") + " 1;\n").unwrap();
            let started = Instant::now();
            output(
                nginx::command(
                    bench.folder.path(),
                    "",
                    &format!("geo $banned {{ include {}; }}", geo.display()),
                )
                .arg("-t"),
            );
            format!("{:.2}", started.elapsed().as_secs_f64())
        });
        println!(
            "| {count} | {own:.2} | {} | {:.0} | {:.0} |",
            peer.unwrap_or_default(),
            control.process.memory("VmHWM"),
            sidecar.process.memory("VmHWM")
        );
    }
}
