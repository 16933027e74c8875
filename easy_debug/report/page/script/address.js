// The selection is the part of the address after "#", so that it can be copied and outlasts a reload.

function addressOf(value) {
  const { role, name, leaf, lane, micro, call, values: own } = value.tensor;
  const n = own.filter((each) => each.step === value.step).indexOf(value);
  const optional = Object.entries({ leaf, lane, micro, call, n }).filter(([, given]) => given);
  return { name, phase: role.key, ...(value.step !== null && { step: value.step }), ...Object.fromEntries(optional) };
}

function valueAt(address) {
  const is = (key, own) => (address[key] ?? "") === String(own || "");
  const tensor = tensors.find((each) => is("name", each.name) && is("phase", each.role.key)
    && ["leaf", "lane", "micro", "call"].every((key) => is(key, each[key])));
  return tensor?.values.filter((value) => !("step" in address) || String(value.step) === address.step)[address.n ?? 0];
}

const fragmentOf = (address) => `#${new URLSearchParams(address)}`;
const currentAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// Where the keyboard goes back to when the panel is closed.
let opener = null;
function select(address) {
  if (!panel.contains(document.activeElement)) opener = document.activeElement;
  location.hash = fragmentOf(address);
  showSelection();
  // In a narrow window the panel now covers the foot of the views.
  if (getComputedStyle(panel).position === "fixed" && opener?.getBoundingClientRect().top > panel.offsetTop - 48) opener.scrollIntoView({ block: "nearest" });
  panel.focus({ preventScroll: true });
}

function link(address, ...children) {
  const node = make("a", { href: fragmentOf(address) }, children);
  // In a notebook's frame, the browser would take the link for one to the notebook.
  node.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    select(address);
  });
  return node;
}

const valueLink = (value, text = fullPlaceOf(value.tensor) + whenOf(value)) => link(addressOf(value), text);
const valueLine = (value, text) => [sign(value.look), " ", valueLink(value, text), " ", make("span", { class: "faint" }, sizesOf(value))];
const findingLine = (finding) => [sign(finding.look), " ", link(finding.address, finding.headline),
  !finding.headline.includes(finding.place) && make("span", { class: "mono" }, ` ${finding.place}`)];

// A view that shows where the selection is listens to this. It is given the selected value or step.
function onSelection(node, act) {
  node.classList.add("follows");
  node.addEventListener("selected", ({ detail }) => act(detail));
}
