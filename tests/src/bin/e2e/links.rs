//! Links are disposable; processes are not.

use std::io::{Read, Write};
use std::time::Duration;

use airlock_client::{Command, Exit};
use airlock_tests::{Home, Running, Sandbox, block_on, eventually, link, noise, tar_of};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_link_cut_in_mid_frame_reconnects).needs_root().short(),
        test!(an_exec_loses_and_repeats_nothing_across_cuts).needs_root().short(),
        test!(transfers_lose_and_repeat_nothing_across_cuts).needs_root(),
        test!(commands_and_calls_happen_once_wherever_the_cut_falls).needs_root(),
    ]
}

fn a_link_cut_in_mid_frame_reconnects() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let supervisor = home.supervisor_pid();
    let mut cat = sandbox.exec("-i", "cat").start();
    for round in ["one", "two", "three"] {
        cat.send(format!("{round}\n"));
        assert_eq!(cat.line(), round);
        link::cut_in_mid_frame(supervisor);
    }
    assert_eq!(cat.finish().ok(), "");
    assert_eq!(sandbox.sh("echo still here"), "still here");
}

const PIECE: usize = 256 << 10;

/// Reads 4 MiB, and cuts a link after each piece.
fn read_and_cut(running: &mut Running, supervisor: u32) -> Vec<u8> {
    let mut data = vec![0; 16 * PIECE];
    for piece in data.chunks_mut(PIECE) {
        running.stdout.read_exact(piece).unwrap();
        eventually("a link to cut", || link::cut(supervisor));
    }
    data
}

fn an_exec_loses_and_repeats_nothing_across_cuts() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let supervisor = home.supervisor_pid();
    let mut cat = sandbox.exec("-i", "echo ran >> /count; cat").start();
    let mut stdin = cat.stdin.take().unwrap();
    let sent = noise(1, 4 << 20);
    // The thread hands stdin back, so the command is still running at the last cut.
    let writer = std::thread::spawn(move || stdin.write_all(&noise(1, 4 << 20)).map(|()| stdin));
    assert!(read_and_cut(&mut cat, supervisor) == sent);
    drop(writer.join().unwrap().unwrap());
    assert_eq!(cat.finish().ok(), "");
    assert_eq!(sandbox.sh("cat /count"), "ran");
}

fn transfers_lose_and_repeat_nothing_across_cuts() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let supervisor = home.supervisor_pid();
    let sent = noise(2, 8 << 20);
    let mut upload = sandbox.cp("- @/tmp").start();
    for piece in tar_of("file", &sent).chunks(2 * PIECE) {
        eventually("a link to cut", || link::cut(supervisor));
        upload.send(piece);
    }
    upload.finish().ok();

    let mut download = sandbox.cp("@/tmp/file -").start();
    let stream = [read_and_cut(&mut download, supervisor), download.finish().fails(0, "").stdout].concat();
    let mut received = Vec::new();
    for entry in tar::Archive::new(&stream[..]).entries().unwrap() {
        entry.unwrap().read_to_end(&mut received).unwrap();
    }
    assert!(received == sent);
}

fn commands_and_calls_happen_once_wherever_the_cut_falls() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let supervisor = home.supervisor_pid();
    sandbox.sh("touch /0");
    block_on(async {
        let client = sandbox.client().await;
        let files = client.files();
        for round in 0..20 {
            let command = client.run(Command::new(["sh", "-c", "printf x >> /count; echo done"]));
            // A second rename would find nothing to move.
            let rename = files.rename(format!("/{round}"), format!("/{}", round + 1));
            let cut = async {
                // Each round's cut falls later in the requests' lives.
                tokio::time::sleep(Duration::from_micros(200 * round * round)).await;
                link::cut(supervisor)
            };
            let (output, renamed, _) = tokio::join!(command, rename, cut);
            let output = output.unwrap();
            let () = renamed.unwrap();
            assert_eq!((output.exit, &output.stdout[..]), (Exit::Code(0), &b"done\n"[..]));
        }
    });
    assert_eq!(sandbox.sh("wc -c < /count"), "20");
}
