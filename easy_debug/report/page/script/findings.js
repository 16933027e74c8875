// The verdict, the lists of findings, and what was checked.

function header() {
  const nouns = data.sides.length > 1 ? [data.is_verify ? "Run" : "Source", data.is_verify ? "Against" : "Baseline"] : ["Run"];
  return make("header", {},
    make("h1", {}, make("span", { class: `verdict ${data.verdict}` }, data.word), " ", data.summary,
      data.filters && [" ", make("span", { id: "filters", class: "mono" }, data.filters)]),
    make("p", { id: "sides", class: "legend" }, data.sides.map((side, at) => make("span", {}, make("span", { class: "faint" }, `${nouns[at]} `), side)),
      make("span", { class: "faint" }, data.footer)),
    !findings.length && data.inexact && !data.is_verify && make("p", {}, `No longer identical from ${data.inexact}.`));
}

function findingsView() {
  const causes = findings.filter((finding) => finding.is_cause);
  return [
    causes.length > 1 && section("findings", "Findings that no earlier one explains", list(causes, findingLine, 8)),
    suspicions.length > 0 && section("suspicions", "Suspicions", faint("These may be meant, and leave the verdict alone."), list(suspicions, findingLine, 8)),
  ];
}

const unjudgedView = () => data.unjudged.length > 0
  && section("unjudged", "What could not be judged", list(data.unjudged, (line) => [sign("unjudged"), " ", line], 8));

function laterView() {
  const withoutFinding = values.filter((value) => value.look === "wrong" && !value.findings);
  const later = [...findings.filter((finding) => !finding.is_cause), ...withoutFinding];
  const unlisted = data.total_findings - findings.length - withoutFinding.length;
  const line = (each) => (each.headline ? [findingLine(each), " ", make("span", { class: "faint" }, each.value && sizesOf(each.value))] : valueLine(each));
  return (later.length > 0 || unlisted > 0) && section("later", `Later ${data.is_one_run ? "findings" : "differences"} (${(later.length + Math.max(unlisted, 0)).toLocaleString("en")})`,
    make("div", { class: "scrolls" }, list(later, line, 200)), unlisted > 0 && faint(`The page has no room for ${unlisted.toLocaleString("en")} of them. --steps and --include make a page of fewer.`));
}

function checksView() {
  const group = (status) => {
    const some = data.checks.filter((check) => check.status === status);
    const cells = ({ code, reason }) => [make("span", { class: "mono code" }, code), reason ?? data.rules[code].summary];
    return some.length > 0 && make("details", { class: status, ...status !== "passed" && { open: "" } },
      make("summary", {}, `${status === "failed" ? "Found something" : status === "skipped" ? "Skipped" : "Passed"} (${some.length})`),
      table(["Rule", status === "skipped" ? "Why" : "What it looks for"], some, cells));
  };
  return section("checks", "What was checked", list(data.notes, (note) => note), ["failed", "skipped", "passed"].map(group));
}

const warningsView = () => data.warnings.length > 0 && section("warnings", "Warnings", list(data.warnings, (line) => line, 12));
