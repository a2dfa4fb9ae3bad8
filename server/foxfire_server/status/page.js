// Replaces only what has changed, so that a selection or a scrolled table elsewhere is left alone.
function follow(shown, fresh, depth) {
  if (shown.isEqualNode(fresh)) return;
  const parts = [...fresh.children];
  if (depth && shown.id === fresh.id && shown.children.length === parts.length) {
    [...shown.children].forEach((part, index) => follow(part, parts[index], depth - 1));
  } else {
    shown.replaceWith(fresh);
  }
}

async function refresh() {
  if (!document.hidden) {
    const reply = await fetch(location.href).catch(() => null);
    document.getElementById("lost").hidden = Boolean(reply?.ok);
    if (reply?.ok) {
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
      follow(document.querySelector("header"), fresh.querySelector("header"), 0);
      follow(document.querySelector("main"), fresh.querySelector("main"), 2);
    }
  }
}

function keepFresh() {
  setTimeout(() => refresh().finally(keepFresh), 2000);
}

document.addEventListener("click", ({ target }) => {
  if (!target.matches(".example button")) return;
  const request = target.closest(".example").querySelector("pre");
  // A page that is neither local nor under TLS has no clipboard. There the selection is ready to be copied.
  getSelection().selectAllChildren(request);
  navigator.clipboard?.writeText(request.textContent);
});

keepFresh();
