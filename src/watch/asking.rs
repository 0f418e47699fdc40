//! Puts the questions of `--ask` on the screen, where the program cannot reach them.

use std::sync::mpsc::{self, Sender};

use tb_enforce::{Answer, Asker, Question};
use tb_policy::Errno;
use tb_tui::{Input, Questions};

use crate::{run::keep, store::Destination};

pub(super) struct OnScreen {
    pub(super) questions: Questions,
    pub(super) model: Sender<Input>,
    pub(super) destination: Destination,
}

fn choices(question: &Question) -> Vec<(char, String, Answer)> {
    let deny = |key, errno| (key, format!("deny, with {errno}"), Answer::Deny(errno));
    let wider = ('1'..).zip(&question.wider).map(|(key, tree)| {
        (key, format!("allow always, for all of {tree}"), Answer::Widen(tree.clone()))
    });
    [('o', "allow once".to_owned(), Answer::Once), ('a', "allow always".to_owned(), Answer::Always)]
        .into_iter()
        .chain(wider)
        .chain([
            deny('d', question.errno),
            deny('n', Errno(nix::Error::ENOENT as u16)),
            deny('e', Errno(nix::Error::ENOSYS as u16)),
            ('K', "kill the program".to_owned(), Answer::Kill),
        ])
        .collect()
}

impl Asker for OnScreen {
    fn ask(&self, question: &Question) -> Answer {
        let (mut choices, (reply, chosen)) = (choices(question), mpsc::channel());
        let program = question.deed.program.file_name();
        let _ = self.questions.send(tb_tui::Question {
            asker: format!("Thread {} of {program} waits", question.deed.thread),
            call: question.deed.operation.clone(),
            needs: question.lacks.iter().map(ToString::to_string).collect(),
            choices: choices.iter().map(|(key, words, _)| (*key, words.clone())).collect(),
            reply,
        });
        // The screen drops a question when the user quits.
        let Ok(index) = chosen.recv() else { return Answer::Deny(question.errno) };
        let (.., answer) = choices.swap_remove(index);
        if let Some(kept) = keep(&self.destination, question, &answer).transpose() {
            let kept =
                kept.map_err(|error| format!("The answer holds only for this run: {error:#}"));
            let _ = self.model.send(Input::Policy(kept.map(Box::new)));
        }
        answer
    }
}
