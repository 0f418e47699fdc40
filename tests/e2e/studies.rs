//! The case studies of the Threadbox paper: each is learned, and then enforced without privileges.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::Duration,
};

use crate::{
    bindings::{KILLED, java, python, unprivileged},
    support::{Ran, Scratch, on_each_backend, run, succeed},
};

on_each_backend!(
    a_flask_upload_cannot_run_a_command,
    only_the_function_with_wpath_unpacks_an_archive,
    an_xml_entity_cannot_reach_the_network,
);

const NOT_ENFORCED: &str = "While tb learns, they are not enforced.";

fn learning(scratch: &Scratch, program: &[String], arguments: &[&str]) -> Command {
    let mut command = scratch.command(&scratch.learner());
    command.args(["--replace", "--"]).args(program).args(arguments);
    command
}

#[track_caller]
fn assert_learned(scratch: &Scratch, rows: &[&str]) {
    let learned = scratch.report("tb.toml").launched().promises();
    for row in rows {
        assert!(learned.iter().any(|found| found == row), "no `{row}` in {learned:?}");
    }
}

pub(crate) struct Server {
    process: Option<Child>,
    port: u16,
}

impl Server {
    pub(crate) fn start(mut command: Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        match line.trim().parse() {
            Ok(port) => Self { process: Some(process), port },
            Err(_) => panic!("no port: {}", Ran::from(process.wait_with_output().unwrap()).stderr),
        }
    }

    /// The body of the answer, if there is one.
    pub(crate) fn ask(&self, request: &str, body: &str) -> Option<String> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).ok()?;
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let text = format!("{request} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(text.as_bytes()).ok()?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).ok()?;
        Some(answer.split_once("\r\n\r\n")?.1.to_owned())
    }

    pub(crate) fn stop(mut self) -> Ran {
        self.ask("POST /quit", "");
        self.process.take().unwrap().wait_with_output().unwrap().into()
    }

    pub(crate) fn serves_ordinary_requests(&self) {
        assert_eq!(self.ask("GET /hello?name=ada", "").as_deref(), Some("hello, ada\n"));
        assert_eq!(self.ask("GET /hello", "").as_deref(), Some("hello, world\n"));
        assert_eq!(self.ask("GET /notes", "").as_deref(), Some("pear\napple\n"));
        assert_eq!(self.ask("POST /upload", "size: 3").as_deref(), Some("{'size': 3}\n"));
        let malformed = self.ask("POST /upload", "[").unwrap();
        assert!(malformed.contains("500 Internal Server Error"), "{malformed}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            // Under `tb learn` the child is tb, and killing that could leave the server behind.
            self.ask("POST /quit", "");
            let _ = (process.kill(), process.wait());
        }
    }
}

fn a_flask_upload_cannot_run_a_command(scratch: Scratch) {
    let app = python(&scratch, "web.py");
    let server = Server::start(learning(&scratch, &app, &[]));
    server.serves_ordinary_requests();
    server.stop().expect(0).says(NOT_ENFORCED);
    assert_learned(&scratch, &["server: rpath net threading", "hello:", "notes: rpath", "upload:"]);

    let command = "!!python/object/apply:os.system [touch marker]";
    let server = Server::start(unprivileged(&scratch, &app, &[]));
    server.serves_ordinary_requests();
    assert_eq!(server.ask("POST /upload", command), None);
    server.stop().expect(KILLED).says("threadbox: killed: thread \"upload\" lacks proc for ");
    assert!(!scratch.path("marker").exists());

    let server = Server::start(unprivileged(&scratch, &app, &["--no-sandbox"]));
    assert_eq!(server.ask("POST /upload", command).as_deref(), Some("0\n"));
    server.stop().expect(0);
    assert!(scratch.path("marker").exists());
}

fn only_the_function_with_wpath_unpacks_an_archive(scratch: Scratch) {
    let program = python(&scratch, "unpack.py");
    succeed(&mut scratch.command(&["tar", "-cf", "files.tar", "input.txt"]));
    let take_output = || {
        assert_eq!(scratch.read("out/input.txt"), scratch.read("input.txt"));
        fs::remove_dir_all(scratch.path("out")).unwrap();
    };
    let (ordinary, flawed) = (["files.tar", "names", "unpack"], ["files.tar", "preview"]);
    succeed(&mut learning(&scratch, &program, &ordinary)).says(NOT_ENFORCED);
    assert_learned(&scratch, &["load: rpath", "names:", "unpack: wpath"]);
    take_output();
    // What is learned is what a thread does, whatever it declares.
    succeed(&mut learning(&scratch, &program, &flawed)).says(NOT_ENFORCED);
    assert_learned(&scratch, &["preview: wpath"]);
    take_output();

    let ran = succeed(&mut unprivileged(&scratch, &program, &ordinary));
    assert_eq!(ran.stdout, "input.txt\ninput.txt\n");
    take_output();
    run(&mut unprivileged(&scratch, &program, &flawed))
        .expect(KILLED)
        .says("threadbox: killed: thread \"preview\" lacks wpath for mkdir\n");
    assert!(!scratch.path("out").exists());
}

fn an_xml_entity_cannot_reach_the_network(scratch: Scratch) {
    let program = java(&scratch, "Parse");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let document = |source: &str| {
        format!("<!DOCTYPE note [<!ENTITY text SYSTEM '{source}'>]><note>&text;</note>")
    };
    scratch.write("local.xml", document("input.txt"));
    scratch.write("remote.xml", document(&format!("http://{}/", listener.local_addr().unwrap())));

    succeed(&mut learning(&scratch, &program, &["local.xml"])).says(NOT_ENFORCED);
    assert_learned(&scratch, &["parser: rpath"]);

    let ran = succeed(&mut unprivileged(&scratch, &program, &["local.xml"]));
    assert_eq!(ran.stdout, "pear\napple\n\n");
    run(&mut unprivileged(&scratch, &program, &["remote.xml"]))
        .expect(KILLED)
        .says("threadbox: killed: thread \"parser\" lacks net for socket\n");
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
