import { Execution } from '../../core/execution.js';
import { DETACHED, nearestScope } from '../../core/scope.js';
import type { Frame } from './frame.js';
import type { Shared, Workspace } from './request-transaction.js';

/** Where running code belongs. As a scope it may wait for its frame, as a `save()` does. */
export class Place {
  constructor(
    readonly workspace: Workspace,
    public frame: Frame,
  ) {}

  /** The calling code's place among the requests of one store, if its request still matters. */
  static current(shared: Shared): Place | undefined {
    const place = nearestScope((scope) => {
      if (scope === DETACHED) return null;
      const found = scope instanceof Execution ? (scope.effects as Partial<Placed>)?.place : scope;
      return found instanceof Place && found.workspace.shared === shared ? found : undefined;
    });
    return place && place.workspace.stack.homeOf(place.frame) !== 'pool' ? place : undefined;
  }

  /** The calling code's frame, if that code belongs to this workspace. */
  static frameIn(workspace: Workspace): Frame | undefined {
    const current = Place.current(workspace.shared);
    return current?.workspace === workspace ? current.frame : undefined;
  }
}

export interface Placed {
  readonly place: Place;
}
