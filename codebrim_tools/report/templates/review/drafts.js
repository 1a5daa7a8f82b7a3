// Text that is being typed. It is saved after a pause, when its field loses the focus, and when the page is hidden.

const PAUSE_MS = 700;
let draft = null;

export function saveDraft() {
  if (!draft) return;
  const { save, text, timer } = draft;
  draft = null;
  clearTimeout(timer);
  save(text.toWellFormed());
}

// The attributes of a text field. The `save` of the first keystroke applies, so it has what the user saw then.
export function bindDraft(key, value, save) {
  const oninput = ({ target }) => {
    if (draft?.key !== key) saveDraft();
    clearTimeout(draft?.timer);
    draft = { key, save: draft?.save ?? save, text: target.value, timer: setTimeout(saveDraft, PAUSE_MS) };
  };
  return { key, value: draft?.key === key ? draft.text : value, oninput, onblur: saveDraft };
}
