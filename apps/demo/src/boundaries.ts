/** The header that makes the demo's server kill itself at a boundary. */
export const DIE_AT = 'Demo-Die-At';

/** The moments of a payment or a refund, in order. Its first step saves, and its second calls. */
export const BOUNDARIES = [
  'before the save commits',
  'after the save commits',
  'before the call is made',
  'before the call commits',
  'after the call commits',
  'before the answer commits',
  'after the answer commits',
] as const;

export type Boundary = (typeof BOUNDARIES)[number] | 'before the undo commits';
