// Two runs side by side.

import { read } from "./api.js";
import { h } from "./dom.js";
import { cost, counted, number, shortId } from "./format.js";
import { crumbs, figures, forkLabel, id, line, section, spendFigures, status, tag } from "./parts.js";
import { runHref } from "./route.js";
import { pathTo } from "./run.js";
import { legend, timeline } from "./timeline.js";

export async function diffPage(parameters) {
  const { sides, answer, members } = await read("diff", parameters);
  const [first, second] = sides;
  const labels = parameters.against ? ["First", "Second"] : ["Source", "Fork"];
  const body = [
    crumbs([...pathTo(second), [shortId(second.id), runHref(second)]], "comparison"),
    h(
      "header.title",
      h("h1", parameters.against ? "Two runs" : "A fork beside its source"),
      line(second.input, "muted"),
    ),
    second.fork?.source === first.id && savings(second.metrics),
    h(
      "div.pair",
      sides.map((run, index) => sideHeading(labels[index], run)),
    ),
    section(
      "Answer",
      sameTag(answer),
      pair(
        answer,
        sides.map((run) => run.answer === null && (run.error ?? "No answer.")),
      ),
    ),
    section("Timeline", legend(sides.flatMap((run) => run.timeline.bars)), h("div.pair", sides.map(sideTimeline))),
    members.map(member),
  ];
  return { title: `${shortId(second.id)} compared`, section: second.evaluation && "evaluations", body };
}

function savings({ reused, model_calls: paid }) {
  const saved = [
    reused.model_calls && `${number(reused.model_calls)} of ${counted(reused.model_calls + paid, "model call")}`,
    reused.tool_calls && counted(reused.tool_calls, "tool call"),
    reused.total_tokens && counted(reused.total_tokens, "token"),
    reused.cost && `a cost of ${cost(reused.cost)}`,
  ].filter(Boolean);
  return saved.length > 0 && h("p.saving", `Saved ${new Intl.ListFormat("en-GB").format(saved)}.`);
}

function sideHeading(label, run) {
  return h(
    "div.card.padded.side",
    h(
      "div.named",
      h("h2", label),
      h("a", { href: runHref(run), "data-row": "" }, id(run.id)),
      status(run),
      h("span.muted", forkLabel(run.fork)),
    ),
    figures(spendFigures(run.metrics)),
    run.fork?.steering && h("div.text.steering", `“${run.fork.steering}”`),
  );
}

function sideTimeline(run) {
  return timeline(run.timeline, {
    link: (bar) => ({ href: runHref(run, { pick: bar.id }) }),
    live: run.status === "running",
  });
}

const isSame = (pieces) => pieces.every(([before, after]) => before === after);

const sameTag = (pieces) => isSame(pieces) && tag("same text");

/** `absent` says, for each side that has no text, why not. */
function pair(pieces, absent) {
  return h(
    "div.pair",
    ["del", "ins"].map((mark, side) => {
      const marked = pieces.map((piece) =>
        piece[0] === piece[1] || !piece[side] ? piece[side] : h(mark, piece[side]),
      );
      return h("div.card.padded.text", { dir: "auto" }, absent[side] ? h("span.muted", absent[side]) : marked);
    }),
  );
}

function member({ name, asked, reused, pieces }) {
  const both = pair(
    pieces,
    asked.map((was) => !was && "Not asked."),
  );
  const how = reused ? tag("reused") : asked[1] && tag("new", "warn");
  return h(
    "details.member",
    { open: !isSame(pieces) && "" },
    h("summary", h("b", name), how, !reused && sameTag(pieces)),
    both,
  );
}
