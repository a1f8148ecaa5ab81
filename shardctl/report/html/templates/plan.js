const sections = [...document.querySelectorAll(".launch")];

function pick() {
  const asked = new URLSearchParams(location.hash.slice(1)).get("launch");
  const isAsked = sections[asked] instanceof Element;
  const number = isAsked ? Number(asked) : advised;
  sections.forEach((section, each) => { section.hidden = each !== number; });
  for (const link of document.querySelectorAll("a[href^='#launch=']")) {
    link.setAttribute("aria-current", link.hash === `#launch=${number}`);
  }
  if (!isAsked) return;
  const name = sections[number].querySelector("header");
  name.focus({preventScroll: true});
  name.scrollIntoView({block: "nearest"});
}

addEventListener("hashchange", pick);
addEventListener("click", ({target}) => {
  if (target.closest("a")?.hash === location.hash) pick();  // which changes no address
});
history.scrollRestoration = "manual";
pick();
