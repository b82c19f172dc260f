/** Resolves, once it watches, to `{ answered }`: a promise for the store's next answer to a claim. */
export async function watchNextClaim({ idempotency }) {
  const store = await idempotency.engine.store();
  const claim = store.claim.bind(store);
  const answered = new Promise((resolve) => {
    store.claim = (request) => claim(request).finally(resolve);
  });
  return { answered };
}
