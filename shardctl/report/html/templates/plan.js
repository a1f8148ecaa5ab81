const sections = [...document.querySelectorAll(".launch")];

function pick() {
  const asked = new URLSearchParams(location.hash.slice(1)).get("launch");
  const number = sections[asked] instanceof Element ? Number(asked) : best;
  sections.forEach((section, each) => { section.hidden = each !== number; });
  for (const link of document.querySelectorAll("a[href^='#launch=']")) {
    link.setAttribute("aria-current", link.hash === `#launch=${number}`);
  }
}

addEventListener("hashchange", () => {
  pick();
  document.querySelector(".launch:not([hidden]) .legend").scrollIntoView({block: "nearest"});
});
pick();
