// The report's columns as objects: tensors, their values in each step, names and findings.

// Each has a sign as well as a colour. The worst is last.
const LOOKS = {
  left_out: ["·", "not compared"],
  sound: ["○", "nothing found"],
  equal: ["=", "equal"],
  close: ["≈", "within tolerance"],
  unjudged: ["?", "not judged"],
  excused: ["~", "off, but no finding"],
  suspect: ["!", "suspicion"],
  wrong: ["△", data.is_one_run ? "later finding" : "later difference"],
  nonfinite: ["✕", "NaN or infinity"],
  cause: ["◆", "cause"],
};
const SEVERITY = Object.fromEntries(Object.keys(LOOKS).map((look, at) => [look, at]));
const isTrouble = (look) => SEVERITY[look] > SEVERITY.close;
const isFault = (look) => SEVERITY[look] >= SEVERITY.wrong;
const sign = (look) => make("span", { class: `sign ${look}`, role: "img", "aria-label": LOOKS[look][1] }, LOOKS[look][0]);
const badge = (look) => make("span", { class: "badge" }, make("span", { class: `sign ${look}`, "aria-hidden": true }, LOOKS[look][0]), ` ${LOOKS[look][1]}`);

// JSON has no infinity, so a negative size stands for it.
const sized = (number) => (number < 0 ? Infinity : number);
const summed = (changes, sum = 0) => changes.map((change) => (sum += change));

const tensors = summed(data.tensors.name).map((name, at) => {
  const { role, leaf, lane, micro, call } = data.tensors;
  return {
    role: data.roles[role[at]], name: data.texts[name], leaf: data.texts[leaf[at]], lane: data.texts[lane[at]],
    micro: micro[at], call: call[at], values: [],
  };
});

const values = summed(data.values.tensor).map((tensor, at) => {
  const { step, state, error, limit } = data.values;
  const value = { at, id: tensor, tensor: tensors[tensor], step: step[at], look: data.states[state[at]], error: sized(error[at]), limit: sized(limit[at]), findings: null };
  value.tensor.values.push(value);
  return value;
});
const textOf = (value, column) => data.texts[data.values[column][value.at]];
const producersOf = (value, column) => data.values[column][value.at].map((offset) => tensors[value.id + offset]);
const countOf = (value) => data.values.count[value.at];

// Ranks are packed as "0-6/2,9".
const hasRank = (packed, first, last = first) => packed !== "" && packed.split(",").some((part) => {
  const [start, end = start, stride = 1] = part.split(/[-/]/).map(Number);
  return start + Math.ceil(Math.max(first - start, 0) / stride) * stride <= Math.min(end, last);
});

// A tensor's value in another value's step, on the same ranks if it has several.
function beside(value, tensor) {
  const found = tensor.values.filter((each) => each.step === value.step);
  const rank = parseInt(textOf(value, "wrong_ranks") || textOf(value, "ranks"));
  return found.find((each) => hasRank(textOf(each, "ranks"), rank)) ?? found[0];
}

function adopt(given, kind) {
  return given.map((finding, at) => {
    const look = kind === "suspicion" ? "suspect" : finding.is_cause ? "cause" : "wrong";
    const adopted = { ...finding, look, address: { [kind]: at + 1 }, value: values[finding.value] };
    if (adopted.value) {
      (adopted.value.findings ??= []).push(adopted);
      if (look === "cause") adopted.value.look = look;
    }
    return adopted;
  });
}
const [findings, suspicions] = [adopt(data.findings, "finding"), adopt(data.suspicions, "suspicion")];
const marked = [...findings.filter((finding) => finding.is_cause), ...suspicions];

const MODEL = "the model";
// As reports print it.
function placeOf({ role, name, leaf }) {
  const own = role.label && name !== role.key ? role.label + (name || MODEL) : name;
  return [own, leaf].filter(Boolean).join(" > ") || "the value";
}
const callOf = ({ lane, micro, call }) => [lane, micro && `micro-batch ${micro}`, call && `call ${call}`].filter(Boolean).join(", ");
const whenOf = ({ step }) => (step === null ? "" : ` at step ${step}`);
const fullPlaceOf = (tensor) => placeOf(tensor) + (callOf(tensor) && ` (${callOf(tensor)})`);

function sizesOf({ look, error, limit }) {
  const other = isFault(look) && look !== "nonfinite" && error > 0 && error < limit && "but it fails another test";
  return [error > 0 && `error ${figure(error)}`, error > 0 && limit > 0 && `tolerance ${figure(limit)}`, other].filter(Boolean).join(", ");
}
const describe = (value) => `${fullPlaceOf(value.tensor)}${whenOf(value)}: ${[LOOKS[value.look][1], sizesOf(value)].filter(Boolean).join(", ")}`;

// Of faults the first, and else the largest error.
function worstOf(some) {
  return some.reduce((worst, value) => {
    const rise = SEVERITY[value.look] - SEVERITY[worst.look];
    return rise > 0 || (!rise && (isTrouble(value.look) ? value.at < worst.at : value.error > worst.error)) ? value : worst;
  }, some[0]);
}

// The keys of a dump or a file are part of its name.
const nameOf = ({ role, name, leaf }) => (role.is_freeform && leaf ? (name ? `${name}.${leaf}` : leaf) : name);
const parentOf = (name) => name.slice(0, Math.max(name.lastIndexOf("."), name.lastIndexOf("/"), 0));

// Each name with its own tensors and the names under it. The whole model's is empty.
const names = new Map([["", { name: "", tensors: [], children: [], faults: 0 }]]);
function entryOf(name) {
  let entry = names.get(name);
  if (!entry) {
    const parent = entryOf(parentOf(name));
    names.set(name, entry = { name, parent, tensors: [], children: [], faults: 0 });
    parent.children.push(entry);
  }
  return entry;
}
for (const layers of data.course?.layers ?? []) layers.names.forEach(entryOf);
for (const tensor of tensors) {
  let entry = entryOf(nameOf(tensor));
  entry.tensors.push(tensor);
  const faults = tensor.values.filter((value) => isFault(value.look)).length;
  for (; entry && faults; entry = entry.parent) entry.faults += faults;
}
const ownValues = (entry) => entry.tensors.flatMap((tensor) => tensor.values);
const ROOT = tensors.length && tensors.every((tensor) => tensor.role.is_freeform) ? "all values" : MODEL;
