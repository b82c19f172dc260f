/**
 * Part of the stored format. A mutation's result is stored as `{ value, nodes }`. What JSON cannot
 * hold is a node, and `[3]` stands for the fourth node, so objects may be shared or form cycles.
 */
export interface StoredResult {
  value: Slot;
  nodes: Node[];
}

export type Slot = string | number | boolean | null | [node: number];

/** A property that is marked `@Exclude()` has only its name. */
export type Member = [name: string, value?: Slot];

export type Node =
  | ['undefined']
  | ['number' | 'bigint' | 'date' | 'bytes', string]
  | ['list' | 'set', Slot[]]
  | ['map', [Slot, Slot][]]
  | ['object', Member[], className?: string]
  | ['scalar', serialized: string, typeName: string];
